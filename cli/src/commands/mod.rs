//! One module for each command, and `steps` for those with numbered checks. A command's module has a clap `Args`, whose
//! doc comment is its help, and `fn run(Args, &Context) -> Result<()>`, which prints through [`Context::report`].

use anyhow::Result;

use crate::context::Context;

macro_rules! commands {
    ($($(#[$attribute:meta])* $variant:ident => $module:ident,)*) => {
        #[derive(clap::Subcommand)]
        pub enum Command {
            $($(#[$attribute])* $variant($module::Args),)*
        }

        impl Command {
            pub fn run(self, context: &Context) -> Result<()> {
                match self {
                    $($(#[$attribute])* Self::$variant(args) => $module::run(args, context),)*
                }
            }
        }
    };
}

#[cfg(feature = "jit")]
mod bench;
mod cache;
mod check;
#[cfg(feature = "jit")]
mod compile;
mod dequantize;
mod doctor;
mod fit;
mod inspect;
mod replay;
mod run;
mod selftest;
mod steps;
#[cfg(feature = "jit")]
mod timings;
mod tune;
mod verify;

commands! {
    Run => run,
    Verify => verify,
    Inspect => inspect,
    #[cfg(feature = "jit")]
    Compile => compile,
    Check => check,
    Dequantize => dequantize,
    Tune => tune,
    #[cfg(feature = "jit")]
    Bench => bench,
    Cache => cache,
    Replay => replay,
    Doctor => doctor,
    Selftest => selftest,
    #[cfg(feature = "jit")]
    Timings => timings,
    Fit => fit,
}
