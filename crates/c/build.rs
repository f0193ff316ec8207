//! Names the library's ABI. The number changes only if a program would have to be built again.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libdownstack.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
