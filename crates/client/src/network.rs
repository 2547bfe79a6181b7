//! Connections out of a sandbox, and into it.

use sandbank_api::{ExposePort, NetworkInfo, NetworkRules, PORT_TOKEN, PortInfo, Result};

use crate::call::Call;
use crate::http::{Patience, Payload, Reply, Request, Tunnel, segment};
use crate::{Control, Sandbox};

impl Sandbox {
    /// Its rules, and what they have refused lately.
    pub fn network(&self, control: &Control) -> Result<NetworkInfo> {
        self.get("/network", control)
    }

    /// Replaces all of its rules.
    pub fn set_network(&self, rules: &NetworkRules, control: &Control) -> Result<NetworkInfo> {
        let put = Request { method: "PUT", ..Request::post(self.route("/network"), rules)? };
        self.client.operate(&Call::new(control), put)
    }

    /// How to reach a port by HTTP. `None` leaves it as public or private as it is.
    pub fn port(&self, port: u16, public: Option<bool>, control: &Control) -> Result<PortInfo> {
        let mut request = ExposePort::default();
        request.public = public;
        self.post(&format!("/ports/{port}"), &request, control)
    }

    /// Connects to a port, whatever its protocol. Fails if nothing listens there.
    pub fn tunnel(&self, port: u16, control: &Control) -> Result<Tunnel> {
        let get = Request::get(self.route(&format!("/ports/{port}/tunnel")));
        let upgrade = get.carrying(Payload::Upgrade, Patience::NONE);
        self.client.fetch_with(&Call::new(control), upgrade, Reply::tunnel)
    }

    /// A URL that needs nothing else: a private port's has the token in its query.
    /// `path` may have a query and a fragment.
    pub fn url(
        &self,
        port: u16,
        path: &str,
        public: Option<bool>,
        control: &Control,
    ) -> Result<String> {
        Ok(url(&self.port(port, public, control)?, path))
    }
}

fn url(port: &PortInfo, path: &str) -> String {
    // What is already escaped, or has a meaning in a URL, stays as it is.
    let escape = |byte: u8| match byte.is_ascii_graphic() && !br#""<>\^`{|}"#.contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    let path: String = path.strip_prefix('/').unwrap_or(path).bytes().map(escape).collect();
    if port.public {
        return format!("{}/{path}", port.url);
    }
    let (path, fragment) = path.split_at(path.find('#').unwrap_or(path.len()));
    let joint = if path.contains('?') { '&' } else { '?' };
    format!("{}/{path}{joint}{PORT_TOKEN}={}{fragment}", port.url, segment(&port.token))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_keeps_its_host_query_and_fragment() {
        let mut port =
            PortInfo { port: 1, public: false, url: "http://h".into(), token: "t".into() };
        for (path, wanted) in [
            ("/", "http://h/?sandbank-token=t"),
            ("@other", "http://h/@other?sandbank-token=t"),
            ("/a?b=%20#c?d", "http://h/a?b=%20&sandbank-token=t#c?d"),
            ("/é \n", "http://h/%C3%A9%20%0A?sandbank-token=t"),
        ] {
            assert_eq!(url(&port, path), wanted);
        }
        port.public = true;
        assert_eq!(url(&port, "a?b#c"), "http://h/a?b#c");
    }
}
