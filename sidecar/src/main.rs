use std::process::ExitCode;

use kvsidecar::pool::HugeHeap;

#[global_allocator]
static HEAP: HugeHeap = HugeHeap;

fn main() -> ExitCode {
    kvsidecar::cli::main()
}
