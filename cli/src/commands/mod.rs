//! One module for each command. A module has a clap `Args`, whose doc comment is the command's help, and
//! `fn run(Args, &Context) -> Result<()>`, which prints through [`Context::report`].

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

mod doctor;
mod replay;

commands! {
    Replay => replay,
    Doctor => doctor,
}
