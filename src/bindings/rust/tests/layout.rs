//! The C compiler checks each struct's layout against the header.
use std::io::Write;
use std::process::{Command, Stdio};

#[test]
fn structs_match_the_header() {
    let headers = [
        "mla/backward.h",
        "mla/prepare.h",
        "mla/select.h",
        "stddef.h",
    ];
    let mut source = headers.map(|name| format!("#include <{name}>\n")).concat();
    let mut require = |claim: String| source += &format!("_Static_assert({claim}, \"{claim}\");\n");
    for (name, size, fields) in mla::sys::LAYOUTS {
        require(format!("sizeof({name}) == {size}"));
        for (field, offset, size) in *fields {
            require(format!("offsetof({name}, {field}) == {offset}"));
            require(format!("sizeof((({name}*)0)->{field}) == {size}"));
        }
    }
    assert!(source.contains("offsetof(mla_attention_args, batch_invariant)"));

    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-", "-I", env!("MLA_INCLUDE_DIR")])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    compiler
        .stdin
        .take()
        .unwrap()
        .write_all(source.as_bytes())
        .unwrap();
    assert!(compiler.wait().unwrap().success());
}
