//! gRPC servers on Unix sockets, for kubelet and its clients. Messages pass as bytes.

mod authority;
mod codec;
mod connection;
mod socket;

use bytes::Bytes;
pub use codec::Raw;
pub use socket::serve;
use tonic::Status;

pub trait Service: Clone + Send + Sync + 'static {
    /// For messages to the operator.
    const NAME: &str;
    const MAX_REQUEST_BYTES: usize;
    type Method: Copy + Send + 'static;

    /// `path` is `/SERVICE/METHOD`.
    fn method(path: &str) -> Result<Self::Method, Status>;

    fn answer(self, method: Self::Method, request: Bytes) -> impl Future<Output = Result<Bytes, Status>> + Send;
}
