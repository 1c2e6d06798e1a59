//! The choices behind a main loop: the tensor-core instruction, the copy engine and the roles.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The choices behind a main loop, each of which can be made by hand. One that cannot be honoured is an error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Pins {
    /// The tensor-core instruction.
    pub mma: Option<MmaKind>,
    /// The engine of every tile that it can copy.
    pub copy: Option<Engine>,
    /// The warpgroups that do nothing but copy: none, one, or one for the weights and one for the rest.
    pub loaders: Option<u8>,
    /// What writes every result that it can.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub store: Option<StoreEngine>,
}

impl Pins {
    /// Whether every choice is the compiler's.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// Each pin after a space, as `--tile` takes them.
impl fmt::Display for Pins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.mma.iter().try_for_each(|mma| write!(f, " mma={mma}"))?;
        self.copy.iter().try_for_each(|copy| write!(f, " copy={copy}"))?;
        self.store.iter().try_for_each(|store| write!(f, " store={store}"))?;
        self.loaders.iter().try_for_each(|loaders| write!(f, " loaders={loaders}"))
    }
}

/// An enum whose values have one word each, in text and in JSON.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$each:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name {
            $($(#[$each])* #[serde(rename = $word)] $variant,)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$variant => $word,)* })
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(word: &str) -> Result<Self, String> {
                match word {
                    $($word => Ok(Self::$variant),)*
                    _ => Err(format!("`{word}` is none of {}", [$($word),*].join(", "))),
                }
            }
        }
    };
}

words! {
    /// A kind of tensor-core instruction.
    MmaKind {
        /// Both operands in registers.
        Sync = "mma.sync",
        /// Weights in registers, and tokens in shared memory.
        Wgmma = "wgmma",
        /// Sums in tensor memory, tokens in shared memory, and weights in either.
        Tcgen05 = "tcgen05",
    }
}

impl MmaKind {
    /// Whether it reads the tokens from memory by itself, and has to be waited for.
    pub fn is_asynchronous(self) -> bool {
        self != Self::Sync
    }
}

words! {
    /// A way to copy from global to shared memory. Each asks more of a tile than the one before.
    Engine {
        /// Through registers.
        Plain = "ld.global",
        /// Asynchronously, by all threads.
        CpAsync = "cp.async",
        /// Asynchronously, by the tensor memory accelerator.
        Tma = "tma",
    }
}

words! {
    /// A way to write a tile to global memory.
    StoreEngine {
        /// From registers, by all threads.
        Plain = "st.global",
        /// From shared memory, by the tensor memory accelerator.
        Tma = "tma",
    }
}
