use std::process::ExitCode;

use kvsidecar::HugeHeap;

#[global_allocator]
static HEAP: HugeHeap = HugeHeap;

fn main() -> ExitCode {
    kvsidecar::main()
}
