//! Links libmla.a, so that programs need no library path. It is the installed one if pkg-config
//! finds that, and is otherwise built from the sources in this crate.
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn pkg_config(package: &Path, options: &[&str]) -> Option<String> {
    let program = env::var_os("PKG_CONFIG").unwrap_or("pkg-config".into());
    let output = Command::new(program)
        .args(options)
        .arg(package)
        .output()
        .ok()?;
    let text = String::from_utf8_lossy(&output.stdout).trim().to_owned();
    output.status.success().then_some(text)
}

fn cmake(command: &mut Command) {
    let status = command
        .status()
        .expect("libmla is not installed, and building it needs cmake");
    assert!(status.success(), "{command:?} failed");
}

/// Returns the path of its mla.pc.
fn build() -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR"));
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    for folder in [
        "cmake",
        "include",
        "kernels",
        "src/api",
        "src/core",
        "src/runtime",
    ] {
        println!("cargo:rerun-if-changed={}", source.join(folder).display());
    }
    let folder = out.join("build");
    let flags = env::var("MLA_CMAKE_FLAGS").unwrap_or_default();
    cmake(
        Command::new("cmake")
            .arg("-S")
            .arg(source)
            .arg("-B")
            .arg(&folder)
            .args(["-DMLA_BUILD_TESTS=OFF", "-DCMAKE_INSTALL_LIBDIR=lib"])
            .args(flags.split_whitespace()),
    );
    let jobs = env::var("NUM_JOBS").unwrap_or("1".into());
    cmake(Command::new("cmake").arg("--build").arg(&folder).args([
        "-t",
        "mla_static",
        "-j",
        &jobs,
    ]));
    cmake(
        Command::new("cmake")
            .arg("--install")
            .arg(&folder)
            .args(["--component", "static", "--prefix"])
            .arg(&out),
    );
    out.join("lib/pkgconfig/mla.pc")
}

fn main() {
    for variable in ["PKG_CONFIG", "PKG_CONFIG_PATH", "MLA_CMAKE_FLAGS"] {
        println!("cargo:rerun-if-env-changed={variable}");
    }
    let recent = concat!("--atleast-version=", env!("CARGO_PKG_VERSION"));
    let package = pkg_config("mla".as_ref(), &[recent]).map_or_else(build, |_| "mla".into());
    let ask =
        |options: &[&str]| pkg_config(&package, options).expect("this crate needs pkg-config");

    let folder = |name: &str| ask(&["--variable", name]).replace("\\ ", " ");
    println!("cargo:rerun-if-changed={}/libmla.a", folder("libdir"));
    println!("cargo:rustc-env=MLA_INCLUDE_DIR={}", folder("includedir"));
    println!("cargo:rustc-link-search=native={}", folder("libdir"));
    // A space within a flag comes escaped.
    for flag in ask(&["--libs", "--static"])
        .replace("\\ ", "\0")
        .split_whitespace()
    {
        if let Some(folder) = flag.strip_prefix("-L") {
            println!(
                "cargo:rustc-link-search=native={}",
                folder.replace('\0', " ")
            );
        } else if let Some(name) = flag.strip_prefix("-l") {
            println!(
                "cargo:rustc-link-lib={}{name}",
                if name == "mla" { "static=" } else { "" }
            );
        }
    }
}
