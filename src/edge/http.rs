//! `/metrics`, `/healthz` and `/readyz`.

use std::convert::Infallible;
use std::net::SocketAddr;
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
            None => Err("write ADDR:PORT, such as 127.0.0.1:9742, or off"),
        }
    }
}

pub async fn serve(listener: tokio::net::TcpListener, daemon: Asker) {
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
