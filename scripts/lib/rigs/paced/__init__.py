"""vLLM at a GPU's pace. Its scheduler, its engine loop and both halves of a connector are real.

The model's outputs are made up, and the GPU is a timeline that says when each step and each copy ends.
"""
