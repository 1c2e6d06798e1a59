//! Binds the library's references to its own functions at link time, so that hiding a symbol does not stop it loading.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic");
    println!("cargo::rerun-if-changed=build.rs");
}
