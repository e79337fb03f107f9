//! Just enough D-Bus to call `SetUnitProperties` on systemd's private socket.
//!
//! zbus cannot be used there: it panics on the sender name that systemd gives its direct peers.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

const METHOD_CALL: u8 = 1;
const METHOD_RETURN: u8 = 2;
const ERROR: u8 = 3;
const MAX_MESSAGE_BYTES: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(20);

pub enum Value {
    Bytes(Vec<u8>),
    Number(u64),
}

/// A little-endian message. Every value is aligned to its size, counted from the message's start.
struct Message(Vec<u8>);

impl Message {
    fn put(&mut self, alignment: usize, bytes: &[u8]) {
        self.0.resize(self.0.len().next_multiple_of(alignment), 0);
        self.0.extend(bytes);
    }

    fn word(&mut self, word: usize) {
        self.put(4, &(word as u32).to_le_bytes());
    }

    fn string(&mut self, text: &str) {
        self.word(text.len());
        self.0.extend(text.bytes().chain([0]));
    }

    fn signature(&mut self, types: &str) {
        self.0.extend([types.len() as u8].into_iter().chain(types.bytes()).chain([0]));
    }

    /// Writes the length of what `fill` adds at `at`.
    fn measured(&mut self, at: usize, fill: impl FnOnce(&mut Self)) {
        self.put(8, &[]);
        let start = self.0.len();
        fill(self);
        let length = (self.0.len() - start) as u32;
        self.0[at..at + 4].copy_from_slice(&length.to_le_bytes());
    }

    fn structs<T>(&mut self, items: &[T], fill: impl Fn(&mut Self, &T)) {
        self.word(0);
        self.measured(self.0.len() - 4, |message| {
            for item in items {
                message.put(8, &[]);
                fill(message, item);
            }
        });
    }
}

fn set_unit_properties(serial: usize, unit: &str, properties: &[(&str, Value)]) -> Vec<u8> {
    let mut message = Message(vec![b'l', METHOD_CALL, 0, 1, 0, 0, 0, 0]);
    message.word(serial);
    let fields = [
        (1, "o", "/org/freedesktop/systemd1"),
        (2, "s", "org.freedesktop.systemd1.Manager"),
        (3, "s", "SetUnitProperties"),
        (8, "g", "sba(sv)"),
    ];
    message.structs(&fields, |message, (code, kind, value)| {
        message.0.push(*code);
        message.signature(kind);
        if *kind == "g" { message.signature(value) } else { message.string(value) }
    });
    message.measured(4, |body| {
        body.string(unit);
        // "Runtime only": nothing is written under /etc.
        body.word(1);
        body.structs(properties, |body, (name, value)| {
            body.string(name);
            match value {
                Value::Bytes(bytes) => {
                    body.signature("ay");
                    body.word(bytes.len());
                    body.0.extend(bytes);
                }
                Value::Number(number) => {
                    body.signature("t");
                    body.put(8, &number.to_le_bytes());
                }
            }
        });
    });
    message.0
}

pub struct Connection {
    socket: BufReader<UnixStream>,
    serial: usize,
}

impl Connection {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut socket = UnixStream::connect(path)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        let uid: String = nix::unistd::geteuid().to_string().bytes().map(|digit| format!("{digit:02x}")).collect();
        // BEGIN goes with the greeting: systemd overlooks a call that arrives in one read with it.
        socket.write_all(format!("\0AUTH EXTERNAL {uid}\r\nBEGIN\r\n").as_bytes())?;
        let (mut socket, mut greeting) = (BufReader::new(socket), String::new());
        (&mut socket).take(256).read_line(&mut greeting)?;
        if !greeting.starts_with("OK ") {
            return Err(io::Error::other("it turned the connection down"));
        }
        Ok(Self { socket, serial: 0 })
    }

    /// The inner error is systemd's reason for refusing.
    pub fn set_unit_properties(&mut self, unit: &str, properties: &[(&str, Value)]) -> io::Result<Result<(), String>> {
        self.serial += 1;
        self.socket.get_mut().write_all(&set_unit_properties(self.serial, unit, properties))?;
        // With one call in flight, the first message that is no signal is its answer.
        loop {
            let mut header = [0; 16];
            self.socket.read_exact(&mut header)?;
            let number = if header[0] == b'l' { u32::from_le_bytes } else { u32::from_be_bytes };
            let [body, fields] = [4, 12].map(|at| number(std::array::from_fn(|index| header[at + index])) as usize);
            if body.max(fields) > MAX_MESSAGE_BYTES {
                return Err(io::Error::other("it sent a message past 1 MiB"));
            }
            let mut rest = vec![0; fields.next_multiple_of(8) + body];
            self.socket.read_exact(&mut rest)?;
            match header[1] {
                METHOD_RETURN => return Ok(Ok(())),
                ERROR => {
                    let reason = rest.get(fields.next_multiple_of(8) + 4..).unwrap_or_default();
                    return Ok(Err(crate::util::text::name(String::from_utf8_lossy(reason).trim_end_matches('\0'))));
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_laid_out_as_the_specification_says() {
        let message = set_unit_properties(7, "a.scope", &[("C", Value::Bytes(vec![12])), ("Q", Value::Number(9))]);
        let body = b"\x07\0\0\0a.scope\0\x01\0\0\0\x30\0\0\0\0\0\0\0\
                     \x01\0\0\0C\0\x02ay\0\0\0\x01\0\0\0\x0c\0\0\0\0\0\0\0\
                     \x01\0\0\0Q\0\x01t\0\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0";
        assert_eq!(message[..12], [b'l', 1, 0, 1, body.len() as u8, 0, 0, 0, 7, 0, 0, 0]);
        let (head, tail) = message.split_at(message.len() - body.len());
        assert_eq!((head.len() % 8, tail), (0, &body[..]));
    }
}
