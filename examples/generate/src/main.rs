//! Continues a prompt with a Llama-family model, greedily.

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use bittile::formats::Scheme;
use bittile::{DType, DeviceSpec};
use bittile_candle::Backend;
use candle_core::Device;
use clap::Parser;
use generate::{Model, Text, Weights, locate};

/// Changes a model's answers least, of the schemes that every GPU runs.
const DEFAULT_SCHEME: &str = "W8A16";

/// Generates text with a Llama, Mistral, Qwen2 or Qwen3 model. Every quantized layer runs through bittile
#[derive(Parser)]
#[command(after_help = "Example:\n  generate HuggingFaceTB/SmolLM2-135M-Instruct \"What is the capital of France?\"")]
struct Args {
    /// A checkpoint's folder or GGUF file, or its name on Hugging Face: OWNER/MODEL, or OWNER/MODEL/FILE.gguf
    model: PathBuf,
    /// A question for a chat model, or else the start of a text
    prompt: String,
    /// What to round an unquantized model to: a preset, or a scheme such as w=int4:g64,a=bf16 [default: W8A16]
    #[arg(long)]
    scheme: Option<Scheme>,
    /// Run the quantized layers in this type, f16 or bf16. A T4 needs f16
    #[arg(long, value_name = "TYPE")]
    dtype: Option<DType>,
    /// cuda, cuda:N or sim:G [default: cuda in a build with that feature, else sim:a100]
    #[arg(long)]
    device: Option<DeviceSpec>,
    /// The most tokens to generate
    #[arg(long, value_name = "COUNT", default_value_t = 32)]
    max_tokens: usize,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
}

fn backend(device: Option<DeviceSpec>) -> Result<Backend> {
    Ok(match device {
        Some(DeviceSpec::Cuda(ordinal)) => {
            anyhow::ensure!(cfg!(feature = "cuda"), "a GPU needs a build with `--features cuda`");
            Backend::new(&Device::new_cuda(ordinal as usize)?)?
        }
        Some(simulated) => Backend::simulated(simulated.to_string().trim_start_matches("sim:"))?,
        None => {
            let device = Device::cuda_if_available(0)?;
            if device.is_cpu() {
                eprintln!("generate: using the simulator, sim:a100; a GPU needs a build with `--features cuda`");
            }
            Backend::new(&device)?
        }
    })
}

fn generate(args: Args) -> Result<()> {
    let mut weights = Weights::open(&locate(&args.model)?, &backend(args.device)?)?;
    if let Some(scheme) = args.scheme {
        weights.quantize(scheme)?;
    } else if !weights.is_quantized() {
        eprintln!("generate: rounding the model to {DEFAULT_SCHEME}; --scheme picks another");
        weights.quantize(DEFAULT_SCHEME.parse()?)?;
    }
    args.dtype.into_iter().for_each(|dtype| weights.set_dtype(dtype));
    let text = Text::of(&weights)?;
    let mut unseen = text.encode(&args.prompt, args.raw)?;
    let mut model = Model::load(&weights).with_context(|| format!("cannot load {}", args.model.display()))?;

    let (mut decode, mut out) = (text.decoder(), io::stdout());
    for _ in 0..args.max_tokens {
        let token = model.next_token(&unseen)?;
        if text.is_end(token) {
            break;
        }
        write!(out, "{}", decode(token)?)?;
        out.flush()?;
        if model.room() == 0 {
            eprintln!("generate: the model's context is full");
            break;
        }
        unseen = vec![token];
    }
    Ok(writeln!(out)?)
}

fn main() -> ExitCode {
    match generate(Args::parse()) {
        // A reader that has seen enough, as `head` has, is no failure.
        Err(error) if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != ErrorKind::BrokenPipe) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
