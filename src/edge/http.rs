//! `/metrics`, `/healthz` and `/readyz`.

use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::str::FromStr;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;

use crate::util::clients::{Clients, PAUSE_AFTER_ACCEPT_ERROR};
use crate::util::query::{Asker, Question};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Listen {
    Off,
    At(SocketAddr),
    /// The pod's IP was to be filled in, and there was none.
    NoAddress,
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // A pod spec cannot know the family of its IP, so it brackets either.
        let spellings = [
            text.to_owned(),
            text.replace(['[', ']'], ""),
            text.replacen("localhost", "127.0.0.1", 1),
            format!("0.0.0.0{text}"),
        ];
        match spellings.iter().find_map(|spelling| spelling.parse().ok()) {
            Some(address) => Ok(Self::At(address)),
            None if text == "off" => Ok(Self::Off),
            // Kubernetes leaves `$(NAME)` as it is if the variable is not set.
            None if text.starts_with("[]:") || text.contains("$(") => Ok(Self::NoAddress),
            None => Err("write ADDR:PORT, such as 127.0.0.1:9742, or off"),
        }
    }
}

/// A port that cannot be had costs the metrics and nothing else.
pub struct Server {
    daemon: Asker,
    state: State,
}

enum State {
    Off,
    NoAddress,
    Failed(SocketAddr, std::io::Error),
    Bound(SocketAddr, TcpListener),
    Serving,
}

impl Server {
    pub fn new(listen: Listen, daemon: Asker) -> Self {
        let state = match listen {
            Listen::Off => State::Off,
            Listen::NoAddress => State::NoAddress,
            Listen::At(address) => bind(address),
        };
        Self { daemon, state }
    }

    /// Starts to serve as soon as the address can be bound. Call it again and again, inside a tokio runtime.
    pub fn listen(&mut self) {
        if let State::Failed(address, _) = self.state {
            self.state = bind(address);
        }
        self.state = match std::mem::replace(&mut self.state, State::Off) {
            State::Bound(address, listener) => match tokio::net::TcpListener::from_std(listener) {
                Ok(listener) => {
                    tokio::spawn(serve(listener, self.daemon.clone()));
                    State::Serving
                }
                Err(error) => State::Failed(address, error),
            },
            other => other,
        };
    }

    pub fn trouble(&self) -> Option<String> {
        match &self.state {
            State::Failed(address, error) => Some(format!(
                "cannot serve metrics on {address}: {error}; pinning goes on, and corepin keeps trying. Free the \
                 address, or choose another --http-listen (Helm: http.port)"
            )),
            State::NoAddress => Some(
                "cannot serve metrics, because --http-listen has no address; pinning goes on. Restart corepin once \
                 the node has an IP"
                    .into(),
            ),
            State::Off | State::Bound(..) | State::Serving => None,
        }
    }
}

fn bind(address: SocketAddr) -> State {
    let bound = TcpListener::bind(address).and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
    match bound {
        Ok(listener) => State::Bound(address, listener),
        Err(error) => State::Failed(address, error),
    }
}

async fn serve(listener: tokio::net::TcpListener, daemon: Asker) {
    let mut clients = Clients::default();
    loop {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(PAUSE_AFTER_ACCEPT_ERROR).await;
            continue;
        };
        let daemon = daemon.clone();
        let service = hyper::service::service_fn(move |request| respond(request, daemon.clone()));
        let connection = hyper::server::conn::http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(16 << 10)
            .serve_connection(TokioIo::new(client), service);
        clients.add(connection).await;
    }
}

async fn respond(request: Request<Incoming>, daemon: Asker) -> Result<Response<Full<Bytes>>, Infallible> {
    let question = match request.uri().path() {
        "/metrics" => Some(Question::Metrics),
        "/healthz" => Some(Question::Alive),
        "/readyz" => Some(Question::Ready),
        _ => None,
    };
    let (status, body) = match question {
        Some(question) => daemon
            .ask(question)
            .await
            .map_or_else(|why| (StatusCode::SERVICE_UNAVAILABLE, why + "\n"), |body| (StatusCode::OK, body)),
        None => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    Ok(response)
}
