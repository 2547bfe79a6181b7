//! What the server tells Prometheus.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use sandbank_engine::Engine;

use crate::native::Admin;

const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Label = (&'static str, String);

pub struct Metrics {
    engine: Arc<Engine>,
    requests: Family<[Label; 2], Counter>,
    latency: Family<[Label; 1], Histogram>,
}

impl Metrics {
    pub fn new(engine: Arc<Engine>) -> Self {
        let histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(0.0001, 4.0, 10));
        Self {
            engine,
            requests: Family::default(),
            latency: Family::new_with_constructor(histogram),
        }
    }

    pub fn record(&self, route: &str, status: u16, elapsed: Duration) {
        let route = ("route", route.to_owned());
        self.requests.get_or_create(&[route.clone(), ("status", status.to_string())]).inc();
        self.latency.get_or_create(&[route]).observe(elapsed.as_secs_f64());
    }

    pub async fn render(_: Admin, Extension(metrics): Extension<Arc<Self>>) -> impl IntoResponse {
        let mut registry = Registry::with_prefix("sandbank");
        registry.register("requests", "Requests answered", metrics.requests.clone());
        registry.register("request_seconds", "Time until a reply begins", metrics.latency.clone());
        let usage = metrics.engine.usage();
        for (name, help, count) in [
            ("sandboxes", "Sandboxes that exist", usage.sandboxes),
            ("spare_sandboxes", "Sandboxes started ahead, for the next creates", usage.spares),
            ("commands", "Commands that are running", usage.commands),
            ("uploads", "Uploads that are unfinished", usage.uploads),
            ("operations", "Changing calls that are under way", usage.operations),
        ] {
            registry.register(name, help, ConstGauge::new(count as i64));
        }
        let (scans, by_method) = (metrics.engine.scans(), Family::<[Label; 1], Counter>::default());
        for (method, count) in scans.by_method {
            by_method.get_or_create(&[("method", method.to_owned())]).inc_by(count);
        }
        registry.register("scans", "Searches for what a sandbox has changed", by_method);
        let names = ConstCounter::new(scans.names);
        registry.register("scanned_names", "Names that those searches looked up", names);
        let used = ConstCounter::new(usage.spares_used as u64);
        registry.register("spare_sandboxes_used", "Creates that took a spare sandbox", used);
        let mut text = String::new();
        encode(&mut text, &registry).expect("writing to a string cannot fail");
        ([(CONTENT_TYPE, MEDIA_TYPE)], text)
    }
}
