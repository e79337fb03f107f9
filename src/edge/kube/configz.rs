//! Asks kubelet's `/configz` for its settings and, where that fails, the Node for how much CPU is reserved.

use std::net::IpAddr;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use http_body_util::{BodyExt, Limited};
use hyper::{Request, StatusCode, Uri};
use kube::client::Body;
use kube::{Client, Config};
use serde_json::Value;
use tokio::sync::{Notify, watch};

use crate::engine::{KubeletConfig, Reading};
use crate::util::{quantity, text};

const MAX_BODY_BYTES: usize = 1 << 20;
/// A kubelet that has just started takes a moment to listen, and then to update its Node.
const FIRST_RETRY: Duration = Duration::from_millis(500);
/// The settings change only at a restart of kubelet, which the daemon normally sees at once.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// Turns a KubeletConfiguration into what corepin needs of it.
pub type Interpret = fn(&Value) -> Result<KubeletConfig>;

/// An address that corepin's token may be sent to: on loopback, or with a certificate to verify.
#[derive(Clone, Debug)]
pub struct KubeletUrl {
    uri: Uri,
    is_loopback: bool,
}

impl FromStr for KubeletUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write https://ADDR:PORT, such as https://127.0.0.1:10250";
        let uri: Uri = text.parse().map_err(|_| FORM)?;
        // Only an address counts, since a name could resolve to anything.
        let address = uri.host().ok_or(FORM)?.trim_matches(['[', ']']).parse::<IpAddr>();
        let is_loopback = address.is_ok_and(|address| address.is_loopback());
        match uri.scheme_str() {
            _ if uri.path() != "/" => Err(FORM),
            Some("http") if !is_loopback => Err("that would send corepin's token unencrypted; write https://"),
            Some("http" | "https") => Ok(Self { uri, is_loopback }),
            _ => Err(FORM),
        }
    }
}

#[derive(Clone, Default)]
pub struct Answers {
    pub configz: Reading<KubeletConfig>,
    pub node_millis: Reading<u64>,
}

/// The daemon's end. Only `first_answer` waits.
pub struct Configz {
    answers: watch::Receiver<Answers>,
    restarted: Arc<Notify>,
}

/// The end that makes the requests.
pub struct Poller {
    url: KubeletUrl,
    interpret: Interpret,
    answers: watch::Sender<Answers>,
    restarted: Arc<Notify>,
}

impl Configz {
    pub fn new(url: KubeletUrl, interpret: Interpret) -> (Self, Poller) {
        let (sender, answers) = watch::channel(Answers::default());
        let restarted = Arc::new(Notify::new());
        (Self { answers, restarted: restarted.clone() }, Poller { url, interpret, answers: sender, restarted })
    }

    pub async fn first_answer(&self) {
        let _ = self.answers.clone().changed().await;
    }

    pub fn take_answers(&mut self) -> Option<Answers> {
        let answers = self.answers.borrow_and_update();
        answers.has_changed().then(|| answers.clone())
    }

    /// Discards answers that have not been taken, since they are from before the restart.
    pub fn kubelet_restarted(&mut self) {
        self.answers.mark_unchanged();
        self.restarted.notify_one();
    }
}

impl Poller {
    pub(super) async fn run(self, node: &str, kubeconfig: Option<&Path>) {
        let mut pause = FIRST_RETRY;
        loop {
            let round = async {
                let answers = self.ask(node, kubeconfig).await;
                let is_answered = matches!(answers.configz, Reading::Known(_));
                self.answers.send_replace(answers);
                tokio::time::sleep(if is_answered { LONGEST_PAUSE } else { pause }).await;
                if is_answered { FIRST_RETRY } else { LONGEST_PAUSE.min(pause * 2) }
            };
            pause = tokio::select! {
                biased;
                () = self.restarted.notified() => FIRST_RETRY,
                next_pause = round => next_pause,
            };
        }
    }

    async fn ask(&self, node: &str, kubeconfig: Option<&Path>) -> Answers {
        let config = match super::load_config(kubeconfig).await {
            Ok(config) => config,
            Err(error) => {
                let why = format!("there are no credentials to ask kubelet with: {}", describe(&error));
                return Answers { configz: Reading::Failed(why), node_millis: Reading::Absent };
            }
        };
        let configz = self.ask_kubelet(config.clone()).await.unwrap_or_else(|error| {
            Reading::Failed(format!("cannot read {}configz: {}", self.url.uri, describe(&error)))
        });
        if matches!(configz, Reading::Known(_)) {
            return Answers { configz, node_millis: Reading::Absent };
        }
        let node_millis = match ask_node(config, node).await {
            Ok(millis) => Reading::Known(millis),
            Err(error) => Reading::Failed(format!("cannot read the Node: {}", describe(&error))),
        };
        Answers { configz, node_millis }
    }

    async fn ask_kubelet(&self, api_server: Config) -> Result<Reading<KubeletConfig>> {
        let (status, body) = get(kubelet_config(api_server, &self.url), "/configz").await?;
        let closed = |why: &str| Ok(Reading::Closed(format!("kubelet's /configz is closed: {why}")));
        match status {
            StatusCode::FORBIDDEN => closed("it takes get on nodes/configz, and Kubernetes 1.33"),
            StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED => closed("enableDebuggingHandlers is false"),
            _ => {
                // 401 is an outage too: kubelet answers it while it cannot reach the API server.
                ensure!(status.is_success(), "it answers {status}");
                let config = &body["kubeletconfig"];
                ensure!(config.is_object(), "the answer is no kubelet's; check --kubelet-url");
                (self.interpret)(config).map(Reading::Known).map_err(|why| anyhow!(why))
            }
        }
    }
}

/// The API server's credentials and CA, for use with kubelet.
fn kubelet_config(mut config: Config, url: &KubeletUrl) -> Config {
    config.cluster_url = url.uri.clone();
    // Most kubelets sign their own certificate. Off loopback it is verified, whatever a kubeconfig says.
    config.accept_invalid_certs = url.is_loopback;
    config.tls_server_name = None;
    // Through a proxy, loopback would be the proxy's machine.
    config.proxy_url = None;
    config
}

async fn ask_node(config: Config, node: &str) -> Result<u64> {
    let (status, body) = get(config, &format!("/api/v1/nodes/{node}")).await?;
    ensure!(status != StatusCode::FORBIDDEN, "it takes get on nodes");
    ensure!(status.is_success(), "the API server answers {status}");
    let cpu = |key: &str| quantity::millis(&body["status"][key]["cpu"]).with_context(|| format!("it has no {key} CPU"));
    cpu("capacity")?.checked_sub(cpu("allocatable")?).context("its allocatable CPU exceeds its capacity")
}

/// The body can hold secrets, such as `staticPodURLHeader`, so no error quotes it. It is `Null` if it is not JSON.
async fn get(config: Config, path: &str) -> Result<(StatusCode, Value)> {
    let exchange = async {
        let response = Client::try_from(config)?.send(Request::get(path).body(Body::empty())?).await?;
        let status = response.status();
        let body = Limited::new(response.into_body(), MAX_BODY_BYTES).collect().await.map_err(|why| anyhow!(why))?;
        Ok((status, serde_json::from_slice(&body.to_bytes()).unwrap_or_default()))
    };
    tokio::time::timeout(super::api::REQUEST_TIMEOUT, exchange).await.map_err(|_| anyhow!("no answer in time"))?
}

fn describe(error: &anyhow::Error) -> String {
    text::bounded(&error.root_cause().to_string(), 200)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_loopback_address_goes_unverified() {
        let is_unverified = |url: &str| {
            let mut api_server = Config::new(Uri::from_static("https://api.invalid"));
            api_server.accept_invalid_certs = true;
            kubelet_config(api_server, &url.parse().unwrap()).accept_invalid_certs
        };
        assert!(is_unverified("https://127.0.0.1:10250") && is_unverified("https://[::1]:10250/"));
        for url in ["https://192.0.2.1:10250", "https://localhost:10250", "https://127.0.0.1@node.invalid:10250"] {
            assert!(!is_unverified(url), "{url}");
        }
    }

    #[test]
    fn the_token_never_leaves_the_node_unencrypted() {
        for url in ["http://192.0.2.1:10255", "127.0.0.1:10250", "https://127.0.0.1:10250/configz", ""] {
            assert!(url.parse::<KubeletUrl>().is_err(), "{url}");
        }
    }
}
