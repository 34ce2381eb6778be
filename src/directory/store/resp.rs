//! The part of Redis's protocol, RESP2, that AUTH, SELECT, GET, SET and DEL need.

use std::io::{self, BufRead, ErrorKind, Read};

use super::limits::REPLY_MAX_BYTES;

/// Far above any status or error that Redis sends.
const LINE_MAX_BYTES: u64 = 4096;

pub enum Reply {
    Ok,
    Integer,
    Value(Option<Vec<u8>>),
    Refusal(String),
}

pub fn encode(words: &[&[u8]]) -> Vec<u8> {
    let mut bytes = format!("*{}\r\n", words.len()).into_bytes();
    for word in words {
        bytes.extend_from_slice(format!("${}\r\n", word.len()).as_bytes());
        bytes.extend_from_slice(word);
        bytes.extend_from_slice(b"\r\n");
    }
    bytes
}

pub fn foreign() -> io::Error {
    io::Error::other("its reply is not Redis's; check the scheme and the port")
}

pub fn read(input: &mut impl BufRead) -> io::Result<Reply> {
    let mut line = Vec::new();
    if input.take(LINE_MAX_BYTES).read_until(b'\n', &mut line)? == 0 {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    let number =
        |digits| str::from_utf8(digits).ok().and_then(|text| text.parse::<u64>().ok()).ok_or_else(foreign);
    match line.strip_suffix(b"\r\n").ok_or_else(foreign)? {
        b"+OK" => Ok(Reply::Ok),
        b"$-1" => Ok(Reply::Value(None)),
        [b'-', text @ ..] => Ok(Reply::Refusal(String::from_utf8_lossy(text).into_owned())),
        [b':', digits @ ..] => number(digits).map(|_| Reply::Integer),
        [b'$', digits @ ..] => read_value(input, number(digits)?).map(|value| Reply::Value(Some(value))),
        _ => Err(foreign()),
    }
}

fn read_value(input: &mut impl BufRead, length: u64) -> io::Result<Vec<u8>> {
    if length > REPLY_MAX_BYTES as u64 {
        let limit = REPLY_MAX_BYTES >> 20;
        return Err(io::Error::other(format!("its reply is longer than {limit} MiB; check the address")));
    }
    // Grows with what arrives, not with what was announced.
    let (mut value, mut end) = (Vec::new(), [0; 2]);
    input.take(length).read_to_end(&mut value)?;
    input.read_exact(&mut end)?;
    if &end == b"\r\n" { Ok(value) } else { Err(foreign()) }
}
