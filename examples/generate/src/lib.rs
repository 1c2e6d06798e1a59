//! A Llama-family model in candle, whose quantized layers run through bittile.

mod config;
mod files;
mod gguf;
mod model;
mod text;
mod weights;

pub use files::locate;
pub use model::Model;
pub use text::Text;
pub use weights::Weights;
