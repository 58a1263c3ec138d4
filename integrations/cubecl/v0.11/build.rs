//! Tells the shared sources which CubeCL they are built against.

fn main() {
    println!("cargo::rustc-cfg=cubecl_0_11");
}
