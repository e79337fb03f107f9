//! However the socket's bytes are cut, the same streams come out, or the same error.
#![no_main]

use corepin::internals::Demux;

fn split(bytes: &[u8], piece: usize) -> Result<[Vec<u8>; 2], String> {
    let (mut demux, mut streams) = (Demux::default(), [Vec::new(), Vec::new()]);
    for mut input in bytes.chunks(piece) {
        while let Some((connection, bytes)) = demux.next(&mut input).map_err(|error| error.to_string())? {
            streams[connection as usize - 1].extend(bytes);
        }
    }
    Ok(streams)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| assert_eq!(split(bytes, 3), split(bytes, usize::MAX)));
