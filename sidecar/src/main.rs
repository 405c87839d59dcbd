use std::process::ExitCode;

fn main() -> ExitCode {
    kvsidecar::cli::main()
}
