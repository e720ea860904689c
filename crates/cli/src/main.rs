//! The `gpusluice` command.

fn main() -> std::process::ExitCode {
    gpusluice_cli::main(std::env::args_os()).into()
}
