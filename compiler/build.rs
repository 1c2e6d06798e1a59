//! Hashes the compiler's source, for `BUILD`. No path enters the hash, so a copied cache still hits.

use std::hash::Hasher;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=src");
    let mut hasher = std::hash::DefaultHasher::new();
    for entry in walkdir::WalkDir::new("src").sort_by_file_name() {
        let entry = entry?;
        if entry.path().extension().is_some_and(|extension| extension == "rs") {
            hasher.write(&std::fs::read(entry.path())?);
        }
    }
    println!("cargo::rustc-env=BITTILE_SOURCE_HASH={:016x}", hasher.finish());
    Ok(())
}
