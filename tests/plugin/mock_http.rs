//! An HTTP server on loopback that plays kubelet, the API server or a proxy.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::corepin::Corepin;
use crate::support::machine::put;

#[derive(Clone, Debug)]
pub struct Request {
    /// The request line and the headers.
    pub head: String,
    pub body: Value,
}

#[derive(Default)]
struct State {
    /// By the start of the request line. The last answer of each list is repeated.
    answers: BTreeMap<String, Vec<(u16, Value)>>,
    requests: Vec<Request>,
}

pub struct MockHttp {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl MockHttp {
    /// It answers 404 until it is told otherwise.
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = server.state.clone();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(serve(client, &state))));
        server
    }

    /// One that `corepin` takes for the API server of the node `n1`.
    pub fn api_server_of(corepin: &mut Corepin) -> Self {
        let server = Self::new();
        server.answer("POST /api/v1/namespaces/", 201, json!({ "metadata": {}, "involvedObject": {} }));
        let kubeconfig = json!({
            "current-context": "c",
            "contexts": [{ "name": "c", "context": { "cluster": "k", "user": "u" } }],
            "clusters": [{ "name": "k", "cluster": { "server": server.url(), "insecure-skip-tls-verify": true } }],
            "users": [{ "name": "u", "user": { "token": "made-up" } }],
        });
        put(corepin.path("kubeconfig"), kubeconfig.to_string());
        corepin.set("KUBECONFIG", corepin.path("kubeconfig").to_str().unwrap());
        corepin.set("NODE_NAME", "n1");
        server
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn answer(&self, start: &str, status: u16, body: Value) {
        self.state.lock().unwrap().answers.insert(start.into(), vec![(status, body)]);
    }

    pub fn fail_once(&self, start: &str, status: u16) {
        self.answer_once(start, status, Value::Null);
    }

    pub fn answer_once(&self, start: &str, status: u16, body: Value) {
        self.state.lock().unwrap().answers.get_mut(start).unwrap().insert(0, (status, body));
    }

    pub fn requests(&self, start: &str) -> Vec<Request> {
        self.state.lock().unwrap().requests.iter().filter(|request| request.head.starts_with(start)).cloned().collect()
    }
}

fn serve(mut client: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let mut reader = BufReader::new(&client);
    let mut head = String::new();
    while reader.read_line(&mut head)? > "\r\n".len() {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;

    let mut state = state.lock().unwrap();
    let (status, answer) = match state.answers.iter_mut().find(|(start, _)| head.starts_with(*start)) {
        Some((_, answers)) if answers.len() > 1 => answers.remove(0),
        Some((_, answers)) => answers[0].clone(),
        None => (404, Value::Null),
    };
    state.requests.push(Request { head, body: serde_json::from_slice(&body).unwrap_or_default() });
    let answer = answer.to_string();
    write!(client, "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{answer}", answer.len())
}
