//! NRI's multiplexer: two ttrpc connections in frames on one socket. No I/O here.

/// The largest ttrpc message.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
pub const TTRPC_HEADER_BYTES: usize = 10;
const FRAME_HEADER_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Connection {
    /// The runtime calls corepin.
    Plugin = 1,
    /// corepin calls the runtime.
    Runtime = 2,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("a frame or message of {0} bytes is past the limit of 4 MiB")]
    TooLarge(usize),
    #[error("a message of type {0} does not belong on its connection")]
    WrongType(u8),
}

/// A fixed-size header that may arrive in pieces, and how much of the body behind it is still to come.
struct Progress<const N: usize> {
    header: [u8; N],
    filled: usize,
    body_left: usize,
}

impl<const N: usize> Default for Progress<N> {
    fn default() -> Self {
        Self { header: [0; N], filled: 0, body_left: 0 }
    }
}

impl<const N: usize> Progress<N> {
    /// Returns true when `input` has completed the header.
    fn fill(&mut self, input: &mut &[u8]) -> bool {
        let piece = take(input, N - self.filled);
        self.header[self.filled..][..piece.len()].copy_from_slice(piece);
        self.filled = (self.filled + piece.len()) % N;
        self.filled == 0
    }

    fn body<'a>(&mut self, input: &mut &'a [u8]) -> &'a [u8] {
        let piece = take(input, self.body_left);
        self.body_left -= piece.len();
        piece
    }
}

fn take<'a>(input: &mut &'a [u8], most: usize) -> &'a [u8] {
    let (piece, rest) = input.split_at(most.min(input.len()));
    *input = rest;
    piece
}

fn number(bytes: &[u8]) -> usize {
    bytes[..4].iter().fold(0, |number, byte| number << 8 | usize::from(*byte))
}

/// The length of the body that follows a ttrpc header.
pub fn body_length(header: &[u8; TTRPC_HEADER_BYTES]) -> usize {
    number(header)
}

/// Splits the socket's bytes by connection, holding nothing but headers.
#[derive(Default)]
pub struct Demux {
    frame: Progress<FRAME_HEADER_BYTES>,
    messages: [Progress<TTRPC_HEADER_BYTES>; 2],
}

impl Demux {
    /// The next run of bytes in `input` that belongs to one connection, or `None` once it is used up.
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<(Connection, &'a [u8])>, FrameError> {
        while !input.is_empty() {
            if self.frame.body_left == 0 {
                if self.frame.fill(input) {
                    self.frame.body_left = number(&self.frame.header[4..]);
                    if self.frame.body_left > MAX_MESSAGE_BYTES + TTRPC_HEADER_BYTES {
                        return Err(FrameError::TooLarge(self.frame.body_left));
                    }
                }
                continue;
            }
            let payload = self.frame.body(input);
            let connection = match number(&self.frame.header) {
                1 => Connection::Plugin,
                2 => Connection::Runtime,
                _ => continue,
            };
            self.check(connection, payload)?;
            return Ok(Some((connection, payload)));
        }
        Ok(None)
    }

    /// Follows the ttrpc messages, because the ttrpc crate would answer a broken one and stay connected.
    fn check(&mut self, connection: Connection, mut payload: &[u8]) -> Result<(), FrameError> {
        let message = &mut self.messages[connection as usize - 1];
        while !payload.is_empty() {
            if message.body_left > 0 {
                message.body(&mut payload);
            } else if message.fill(&mut payload) {
                message.body_left = body_length(&message.header);
                if message.body_left > MAX_MESSAGE_BYTES {
                    return Err(FrameError::TooLarge(message.body_left));
                }
                // Requests are type 1 and responses type 2, like the connections that they arrive on.
                if message.header[8] != connection as u8 {
                    return Err(FrameError::WrongType(message.header[8]));
                }
            }
        }
        Ok(())
    }
}

/// Starts the frames for one message; its body is to be appended. The ttrpc header gets a frame of
/// its own because the Go side drops the connection on a frame that is larger than its pending read.
pub fn frames_before_body(connection: Connection, header: &[u8; TTRPC_HEADER_BYTES]) -> Vec<u8> {
    let length = body_length(header);
    let frame = |length: usize| [connection as u32, length as u32].into_iter().flat_map(u32::to_be_bytes);
    let mut bytes = Vec::with_capacity(2 * FRAME_HEADER_BYTES + TTRPC_HEADER_BYTES + length);
    bytes.extend(frame(TTRPC_HEADER_BYTES).chain(*header));
    if length > 0 {
        bytes.extend(frame(length));
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(connection: u32, payload: &[u8]) -> Vec<u8> {
        [&connection.to_be_bytes()[..], &(payload.len() as u32).to_be_bytes(), payload].concat()
    }

    fn message(kind: u8, body: &[u8]) -> Vec<u8> {
        [&(body.len() as u32).to_be_bytes()[..], &[0, 0, 0, 1, kind, 0], body].concat()
    }

    fn split(bytes: &[u8], piece: usize) -> Result<[Vec<u8>; 2], FrameError> {
        let (mut demux, mut streams) = (Demux::default(), [Vec::new(), Vec::new()]);
        for mut input in bytes.chunks(piece) {
            while let Some((connection, bytes)) = demux.next(&mut input)? {
                streams[connection as usize - 1].extend(bytes);
            }
        }
        Ok(streams)
    }

    #[test]
    fn streams_are_reassembled_however_the_bytes_are_cut() {
        let (request, response) = (message(1, b"a request"), message(2, b""));
        let bytes =
            [frame(1, &request[..4]), frame(9, b"junk"), frame(2, &response), frame(1, b""), frame(1, &request[4..])];
        for piece in 1..40 {
            assert_eq!(split(&bytes.concat(), piece), Ok([request.clone(), response.clone()]));
        }
    }

    #[test]
    fn broken_input_is_refused_at_its_header() {
        assert_eq!(split(&[0, 0, 0, 1, 0x7f, 0, 0, 0], 8), Err(FrameError::TooLarge(0x7f00_0000)));
        assert_eq!(split(&frame(1, &[1, 0, 0, 0, 0, 0, 0, 1, 1, 0]), 64), Err(FrameError::TooLarge(1 << 24)));
        assert_eq!(split(&frame(1, &message(3, b"")), 64), Err(FrameError::WrongType(3)));
    }

    #[test]
    fn an_empty_body_gets_no_frame() {
        let header = message(2, b"").try_into().unwrap();
        assert_eq!(frames_before_body(Connection::Plugin, &header), frame(1, &header));
    }
}
