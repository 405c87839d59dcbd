from put_back.planting import planted
from rigs.harness import ROOT


def test_each_known_fault_can_still_be_put_back():
    texts = planted(ROOT)
    assert texts and all(text != (ROOT / path).read_text() for path, text in texts.items())
