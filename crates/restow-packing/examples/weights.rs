//! Prints what the tensors of each `.safetensors` file pack to. For a file of f32 it also prints what they
//! pack to as bf16.

use std::{env, fs, io};

fn main() -> io::Result<()> {
    for path in env::args().skip(1) {
        let file = fs::read(&path)?;
        let (header, tensors) = file
            .split_first_chunk()
            .and_then(|(size, rest)| rest.split_at_checked(u64::from_le_bytes(*size) as usize))
            .ok_or_else(|| io::Error::other(format!("{path} is not a safetensors file")))?;
        print!("{path}: {:.3}", ratio(tensors));
        if String::from_utf8_lossy(header).contains("\"F32\"") {
            let high_halves =
                tensors.as_chunks::<4>().0.iter().flat_map(|float| [float[2], float[3]]);
            print!(", and {:.3} as bf16", ratio(&high_halves.collect::<Vec<_>>()));
        }
        println!();
    }
    Ok(())
}

fn ratio(bytes: &[u8]) -> f64 {
    restow_packing::measure(bytes) as f64 / bytes.len() as f64
}
