//! The `bittile` command.

fn main() -> std::process::ExitCode {
    bittile_cli::main(std::env::args_os()).into()
}
