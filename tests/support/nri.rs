//! The runtime's end of the NRI wire, written apart from corepin's, and as strict as the Go original.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use prost::Message;

/// Declares protobuf messages: `tag name: Type = (prost's kind)`.
#[macro_export]
macro_rules! messages {
    ($($name:ident { $($tag:literal $field:ident: $ty:ty = ($($kind:tt)*),)* })*) => {$(
        #[derive(Clone, PartialEq, prost::Message)]
        pub struct $name { $(#[prost($($kind)*, tag = $tag)] pub $field: $ty,)* }
    )*};
}

pub type Map = BTreeMap<String, String>;

messages! {
    Request { "1" service: String = (string), "2" method: String = (string), "3" payload: Vec<u8> = (bytes), "4" timeout: i64 = (int64), }
    Response { "1" status: Option<Status> = (message, optional), "2" payload: Vec<u8> = (bytes), }
    Status { "1" code: i32 = (int32), "2" message: String = (string), }
    Register { "1" name: String = (string), "2" index: String = (string), }
    Configure { "1" config: String = (string), "2" name: String = (string), "3" version: String = (string), "6" nri_version: String = (string), }
    Configured { "2" events: i32 = (int32), }
    Synchronize { "1" pods: Vec<Pod> = (message, repeated), "2" containers: Vec<Container> = (message, repeated), "3" more: bool = (bool), }
    Synchronized { "1" updates: Vec<Update> = (message, repeated), "2" more: bool = (bool), }
    Lifecycle { "1" pod: Option<Pod> = (message, optional), "2" container: Option<Container> = (message, optional), "3" resources: Option<Resources> = (message, optional), }
    StateChange { "1" event: i32 = (int32), "2" pod: Option<Pod> = (message, optional), "3" container: Option<Container> = (message, optional), }
    Created { "1" adjust: Option<Adjustment> = (message, optional), "2" updates: Vec<Update> = (message, repeated), }
    Updates { "1" updates: Vec<Update> = (message, repeated), }
    Pod { "1" id: String = (string), "2" name: String = (string), "3" uid: String = (string), "4" namespace: String = (string), "5" labels: Map = (btree_map = "string, string"), "6" annotations: Map = (btree_map = "string, string"), "7" handler: String = (string), "8" linux: Option<LinuxPod> = (message, optional), }
    LinuxPod { "2" resources: Option<Resources> = (message, optional), "3" cgroup_parent: String = (string), "4" cgroups_path: String = (string), }
    Container { "1" id: String = (string), "2" pod: String = (string), "3" name: String = (string), "4" state: i32 = (int32), "6" annotations: Map = (btree_map = "string, string"), "8" env: Vec<String> = (string, repeated), "9" mounts: Vec<Mount> = (message, repeated), "11" linux: Option<LinuxContainer> = (message, optional), }
    LinuxContainer { "2" devices: Vec<Device> = (message, repeated), "3" resources: Option<Resources> = (message, optional), "5" cgroups_path: String = (string), }
    Mount { "1" destination: String = (string), "2" kind: String = (string), "3" source: String = (string), "4" options: Vec<String> = (string, repeated), }
    Device { "1" path: String = (string), "2" kind: String = (string), "3" major: i64 = (int64), "4" minor: i64 = (int64), }
    Resources { "1" memory: Option<Memory> = (message, optional), "2" cpu: Option<Cpu> = (message, optional), "3" hugepages: Vec<HugepageLimit> = (message, repeated), }
    HugepageLimit { "1" page_size: String = (string), "2" limit: u64 = (uint64), }
    Memory { "1" limit: Option<i64> = (message, optional), "3" swap: Option<i64> = (message, optional), }
    Cpu { "1" shares: Option<u64> = (message, optional), "2" quota: Option<i64> = (message, optional), "3" period: Option<u64> = (message, optional), "6" cpus: String = (string), "7" mems: String = (string), }
    Adjustment { "2" annotations: Map = (btree_map = "string, string"), "3" mounts: Vec<Mount> = (message, repeated), "4" env: Vec<Variable> = (message, repeated), "6" linux: Option<LinuxAdjustment> = (message, optional), }
    Variable { "1" key: String = (string), "2" value: String = (string), }
    LinuxAdjustment { "2" resources: Option<Resources> = (message, optional), }
    Update { "1" id: String = (string), "2" linux: Option<LinuxUpdate> = (message, optional), "3" ignore_failure: bool = (bool), }
    LinuxUpdate { "1" resources: Option<Resources> = (message, optional), }
}

impl Update {
    pub fn cpu(&self) -> Cpu {
        let resources = self.linux.clone().unwrap().resources.expect("CRI-O panics on an update without resources");
        assert_eq!(resources.memory, None, "an update sets memory");
        resources.cpu.unwrap()
    }
}

/// The size of ttrpc's read buffer in Go.
const GO_BUFFER: usize = 4096;

pub struct Wire {
    pub socket: UnixStream,
    next_stream: u32,
    /// The plugin's own calls that have not been answered.
    calls: Vec<(u32, Request)>,
}

impl Wire {
    pub fn new(socket: UnixStream) -> Self {
        socket.set_nonblocking(false).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        Self { socket, next_stream: 1, calls: Vec::new() }
    }

    /// As Go cuts it: the first 4096 bytes, then the rest.
    fn frames(connection: u32, stream: u32, body: &[u8]) -> Vec<u8> {
        let kind = connection as u8;
        let message = [&(body.len() as u32).to_be_bytes()[..], &stream.to_be_bytes(), &[kind, 0], body].concat();
        let (first, rest) = message.split_at(message.len().min(GO_BUFFER));
        let frame =
            |payload: &[u8]| [&connection.to_be_bytes()[..], &(payload.len() as u32).to_be_bytes(), payload].concat();
        [first, rest].into_iter().filter(|payload| !payload.is_empty()).map(frame).collect::<Vec<_>>().concat()
    }

    fn frame(&mut self) -> io::Result<(u32, Vec<u8>)> {
        let mut header = [0; 8];
        self.socket.read_exact(&mut header)?;
        let mut payload = vec![0; u32::from_be_bytes(header[4..].try_into().unwrap()) as usize];
        assert!(!payload.is_empty(), "an empty frame");
        self.socket.read_exact(&mut payload)?;
        Ok((u32::from_be_bytes(header[..4].try_into().unwrap()), payload))
    }

    /// Reads one message. Returns it if it is a response, and keeps it if it is a call.
    fn receive(&mut self) -> io::Result<Option<(u32, Response)>> {
        let (connection, mut bytes) = self.frame()?;
        assert!(
            bytes.len() <= GO_BUFFER,
            "a frame of {} bytes where a header is due kills a Go runtime's connection",
            bytes.len()
        );
        let number = |at: usize| u32::from_be_bytes(bytes[at..at + 4].try_into().unwrap());
        let (length, stream) = (number(0) as usize, number(4));
        assert!(length <= 4 << 20, "a message past 4 MiB");
        if bytes.len() < 10 + length {
            bytes.extend(self.frame()?.1);
        }
        assert_eq!(bytes.len(), 10 + length, "a message must be one frame or two");
        if connection == 2 {
            self.calls.push((stream, Request::decode(&bytes[10..]).unwrap()));
            return Ok(None);
        }
        Ok(Some((stream, Response::decode(&bytes[10..]).unwrap())))
    }

    /// The bytes of the next request, which the caller has to send.
    pub fn request(&mut self, method: &str, payload: Vec<u8>) -> Vec<u8> {
        let request = Request {
            service: "nri.pkg.api.v1alpha1.Plugin".into(),
            method: method.into(),
            payload,
            timeout: 20_000_000_000,
        };
        self.next_stream += 2;
        Self::frames(1, self.next_stream - 2, &request.encode_to_vec())
    }

    pub fn begin(&mut self, method: &str, payload: Vec<u8>) {
        let bytes = self.request(method, payload);
        self.socket.write_all(&bytes).unwrap();
    }

    pub fn finish(&mut self) -> Result<Vec<u8>, Status> {
        loop {
            if let Some((stream, response)) = self.receive().expect("corepin did not answer") {
                assert_eq!(stream + 2, self.next_stream);
                return response.status.filter(|status| status.code != 0).map_or(Ok(response.payload), Err);
            }
        }
    }

    pub fn call<R: Message + Default>(&mut self, method: &str, request: &impl Message) -> Result<R, Status> {
        self.begin(method, request.encode_to_vec());
        self.finish().map(|payload| R::decode(&*payload).unwrap())
    }

    /// Waits for the plugin's next call.
    pub fn next_call<R: Message + Default>(&mut self, method: &str) -> (u32, R) {
        while self.calls.is_empty() {
            assert!(self.receive().expect("corepin made no call").is_none());
        }
        let (stream, request) = self.calls.remove(0);
        assert_eq!((request.service.as_str(), request.method.as_str()), ("nri.pkg.api.v1alpha1.Runtime", method));
        (stream, R::decode(&*request.payload).unwrap())
    }

    pub fn answer(&mut self, stream: u32, status: Status) {
        let response = Response { status: Some(status), payload: Vec::new() };
        self.socket.write_all(&Self::frames(2, stream, &response.encode_to_vec())).unwrap();
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    pub fn expect_hang_up(&mut self) {
        let error = self.receive().expect_err("corepin answered");
        assert!(matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset), "{error}");
    }
}
