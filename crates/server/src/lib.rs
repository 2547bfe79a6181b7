//! The HTTP front doors of Sandbank. They translate, and leave all logic to the engine.

mod app;
mod body;
mod cluster;
mod code;
mod config;
mod connection;
mod console;
mod crowd;
mod data_dir;
mod e2b;
#[cfg(target_env = "gnu")]
mod heap;
mod inbound;
mod keys;
mod links;
mod listen;
mod metrics;
mod native;
mod routes;
mod tenants;
mod tls;
mod vercel;
mod websocket;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sandbank_api::{Check, Context, Error, Result, VERSION};
use sandbank_engine::Engine;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use app::App;
use cluster::{Cluster, Peers};
use config::Config;
use connection::Connections;
use data_dir::DataDir;
use inbound::PortUrls;
use keys::Keys;
use listen::Listeners;
pub use sandbank_engine::run_as_helper;
use tenants::{Keeper, Tenants};

/// How long a stop lets calls that are under way run before it cancels them.
const STOP_GRACE: Duration = Duration::from_secs(10);

/// Each option that is set wins over the config file.
#[derive(Clone, Debug, Default)]
pub struct ServeOptions {
    pub listen: Option<String>,
    pub data_dir: Option<PathBuf>,
    pub config: Option<PathBuf>,
    /// Where snapshots are kept: a `file://`, `s3://`, `gs://` or `az://` URL.
    pub store: Option<String>,
    /// Listen on the Unix socket alone, and end once idle or when a named server wants the folder.
    pub private: bool,
}

/// Runs a server until it is told to stop. `Busy` means that another one has the data folder.
pub fn serve(options: ServeOptions) -> Result<()> {
    sandbank_engine::obtain_cgroup();
    let config = Config::load(&options)?;
    let tls = config.tls.as_ref().map(tls::acceptor).transpose()?;
    let urls = PortUrls::new(config.port_domain())?;
    let data_dir = DataDir::claim(&config.data_dir()?, options.private)?;
    start_logging();
    // Each sandbox, connection and transfer holds descriptors.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });

    #[cfg(target_env = "gnu")]
    heap::keep_small();
    let runtime = tokio::runtime::Runtime::new().during("cannot start the runtime")?;
    let outcome = runtime.block_on(async {
        // At once, since a container's first process gets no signal that it does not handle.
        let mut stop = std::pin::pin!(told_to_stop()?);
        let keys = Keys::load(&data_dir.path, config.api_key.as_deref())?;
        let (mut settings, mut peers) = (config.settings(&data_dir.path), None);
        settings.is_private = options.private;
        if let Some(cluster) = &config.cluster {
            if options.private || !keys.has_given_main() {
                return Err(Error::invalid(
                    "a node needs `sandbank serve`, and the same SANDBANK_API_KEY or api_key as \
                     the others",
                ));
            }
            let joined = tokio::select! {
                joined = Peers::join(cluster, &data_dir.path) => joined?,
                _ = &mut stop => return Ok(()),
            };
            (peers, settings.node) = Some(joined).unzip();
        }
        let engine = Engine::open(settings).await?;
        let address = (!options.private).then(|| config.listen());
        let opened = async {
            let keeper =
                peers.clone().map_or(Keeper::Folder(data_dir.path.clone()), Keeper::Cluster);
            let tenants = Tenants::open(Arc::clone(&engine), keeper)?;
            let listeners = Listeners::bind(&data_dir.path, address, tls, urls).await?;
            let cluster = match peers {
                Some(peers) => {
                    Some(Cluster::start(peers, Arc::clone(&engine), Arc::clone(&tenants)).await?)
                }
                None => None,
            };
            let app = App::new(&engine, Arc::clone(&listeners.port_urls), tenants, cluster);
            Ok((Arc::new(app), listeners))
        };
        let (app, listeners) = match opened.await {
            Ok(opened) => opened,
            Err(error) => {
                engine.stop().await;
                return Err(error);
            }
        };
        let connections = Connections::new(Arc::clone(&app), keys, config.max_connections());
        let idle_exit = options.private.then(|| config.idle_exit());
        let stop = async {
            tokio::select! {
                signal = stop => signal,
                () = data_dir.until_wanted(), if options.private => "`sandbank serve` takes over",
            }
        };
        listen_until_stopped(&listeners, &connections, &engine, idle_exit, stop).await;
        if let Some(cluster) = &app.cluster {
            // Requests for what it still has must reach it.
            tokio::select! {
                never = listeners.accept_all(&connections) => match never {},
                () = cluster.drain() => {}
            }
        }
        drop(listeners);
        connections.close_when_idle();
        let _ = tokio::time::timeout(STOP_GRACE, engine.operations.all_ended()).await;
        engine.stop().await;
        connections.await_closed().await;
        // Last, since the other nodes then cut their connections to this one.
        if let Some(cluster) = &app.cluster {
            cluster.leave().await;
        }
        tracing::info!("stopped");
        Ok(())
    });
    runtime.shutdown_background();
    outcome
}

async fn listen_until_stopped(
    listeners: &Listeners,
    connections: &Connections,
    engine: &Engine,
    idle_exit: Option<Duration>,
    stop: impl Future<Output = &'static str>,
) {
    tracing::info!(version = VERSION, url = listeners.url, "listening");
    // Whoever started a private server may have stopped reading.
    let _ = writeln!(std::io::stdout(), "listening on {}", listeners.url);
    let reason = tokio::select! {
        never = listeners.accept_all(connections) => match never {},
        () = listeners.until_idle(connections, engine, idle_exit) => "idle",
        signal = stop => signal,
    };
    tracing::info!(reason, "stopping");
}

fn told_to_stop() -> Result<impl Future<Output = &'static str>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => "SIGTERM",
            _ = interrupt.recv() => "SIGINT",
        }
    })
}

/// JSON lines on standard error, so that no text from a sandbox can pass for a line of its own.
fn start_logging() {
    let filter = EnvFilter::try_from_env("SANDBANK_LOG").unwrap_or_else(|_| "info".into());
    let logger = tracing_subscriber::fmt().json().flatten_event(true).with_env_filter(filter);
    // A program that embeds the server may have a logger already.
    let _ = logger
        .with_target(false)
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .try_init();
}

/// What this machine allows, found by starting a throwaway sandbox under `data_dir`.
pub fn doctor(data_dir: &Path) -> Vec<Check> {
    sandbank_engine::examine(data_dir)
}
