//! Has the C compiler compare every size, offset and constant in `abi` with rdma-core's headers.

use std::io::Write;
use std::process::{Command, Stdio};

use super::abi::{CONSTANTS, STRUCTURES};

pub enum Extent {
    Whole,
    Prefix,
}

pub struct Structure {
    pub name: &'static str,
    pub extent: Extent,
    pub size: usize,
    pub alignment: usize,
    pub fields: &'static [Field],
}

pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    pub size: usize,
}

fn claims() -> Vec<String> {
    let mut claims: Vec<_> = CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")).collect();
    for Structure { name, extent, size, alignment, fields } in STRUCTURES {
        claims.push(match extent {
            Extent::Whole => format!("sizeof({name}) == {size}"),
            Extent::Prefix => format!("sizeof({name}) >= {size}"),
        });
        claims.push(format!("_Alignof({name}) == {alignment}"));
        for Field { name: field, offset, size } in fields.iter().filter(|field| !field.name.starts_with('_'))
        {
            claims.push(format!("offsetof({name}, {field}) == {offset}"));
            claims.push(format!("sizeof((({name} *)0)->{field}) == {size}"));
        }
    }
    claims
}

/// The error is what the compiler said.
fn compile(claims: &[String]) -> Result<(), String> {
    let mut source = String::from("#include <stddef.h>\n#include <infiniband/mlx5dv.h>\n");
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
    let mut compiler = Command::new("sh")
        .args(["-c", "${CC:-cc} -fsyntax-only -x c -"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("cannot start sh");
    let mut input = compiler.stdin.take().unwrap();
    // A compiler that stops reading early says why on its standard error.
    let writer = std::thread::spawn(move || input.write_all(source.as_bytes()));
    let output = compiler.wait_with_output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    writer.join().unwrap().map_err(|cause| format!("the compiler did not read its input: {cause}"))
}

#[test]
fn the_binding_matches_the_real_header() {
    if let Err(complaint) = compile(&claims()) {
        panic!("the binding is wrong, or a C compiler or libibverbs-dev is missing:\n{complaint}");
    }
}

#[test]
fn a_wrong_size_is_caught() {
    let complaint = compile(&["sizeof(struct ibv_sge) == 17".into()]).unwrap_err();
    assert!(complaint.contains("sizeof(struct ibv_sge) == 17"), "{complaint}");
}
