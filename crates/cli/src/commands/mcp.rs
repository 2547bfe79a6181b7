//! `sandbank mcp`

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use sandbank_api::{Context, Error, RawPath, Result, VERSION};
use sandbank_client::{CancelToken, Control};
use tokio::sync::RwLock;

use crate::arguments::{DefaultArguments, SandboxArguments, environment};
use crate::copies::CopyArguments;
use crate::signals;
use crate::tools::{self, Plan, Workshop};

const INSTRUCTIONS: &str = "These tools work in a Linux sandbox. Relative paths start at its \
    working folder, usually /workspace. Every run, write and edit can be taken back with undo, except in a mounted bucket, \
    volume or grant. Fork gives a copy in which to try something. Output is bounded, and says so where it was cut.";
const SIGNAL_CHECK: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Arguments {
    /// The sandbox to work in. One of this name is made if there is none [default: a new one]
    #[arg(value_name = "ID_OR_NAME")]
    name: Option<String>,
    /// Put this folder's contents in a new sandbox's /workspace, and work there
    #[arg(long, value_name = "LOCAL")]
    copy: Option<PathBuf>,
    /// Copy the credentials that this .gitignore line matches, which are else left out
    #[arg(long, value_name = "PATTERN", requires = "copy")]
    include: Vec<String>,
    /// Set a variable in a new sandbox; a bare NAME passes on its value here
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// At the end, delete the sandbox and the forks that were made
    #[arg(long)]
    rm: bool,
    #[command(flatten)]
    defaults: DefaultArguments,
    #[command(flatten)]
    sandbox: SandboxArguments,
}

#[derive(Clone)]
struct Server {
    workshop: Arc<Workshop>,
    /// Shared by the calls under way, so that the end can wait for them.
    busy: Arc<RwLock<()>>,
    ending: CancelToken,
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("sandbank", VERSION))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::all().map(|entry| entry.tool).into()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let entry = tools::all().into_iter().find(|entry| entry.tool.name == request.name);
        let unknown =
            || ErrorData::invalid_params(format!("there is no tool {:?}", request.name), None);
        let (call, arguments) =
            (entry.ok_or_else(unknown)?.call, request.arguments.unwrap_or_default());
        let (server, busy) = (self.clone(), Arc::clone(&self.busy).read_owned().await);
        let mut control = Control::default();
        control.interrupt = Some(Arc::new(move || {
            let is_over = context.ct.is_cancelled() || server.ending.is_cancelled();
            if is_over { Err(Error::cancelled()) } else { Ok(()) }
        }));
        let workshop = Arc::clone(&self.workshop);
        let done =
            tokio::task::spawn_blocking(move || (call(&workshop, arguments, &control), busy).0);
        let done =
            done.await.map_err(|error| ErrorData::internal_error(error.to_string(), None))?;
        Ok(match done {
            Ok(text) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Err(error) => {
                CallToolResult::error(vec![ContentBlock::text(tools::clipped(&error.message))])
            }
        }
        .into())
    }
}

pub fn main(
    Arguments { name, copy, include, env, rm, defaults, sandbox }: Arguments,
) -> Result<u8> {
    let (mut request, manifest) = sandbox.request()?;
    request.name = name;
    request.track.get_or_insert(true);
    defaults.apply(&mut request);
    request.env.extend(environment(&env)?);
    if let Some(folder) = &copy {
        std::fs::read_dir(folder).during(format_args!("--copy {}", RawPath::from(&**folder)))?;
        if request.image.is_some() || request.snapshot.is_some() {
            request.cwd.get_or_insert(sandbank_api::WORKSPACE.into());
        }
    }
    let copies = CopyArguments::of_folder(copy, include).read(&request, &manifest, true)?;
    let workshop = Arc::new(Workshop::new(crate::client()?, Plan { request, manifest, copies }));
    let server = Server { workshop, busy: Arc::default(), ending: CancelToken::new() };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let served = runtime.block_on(async {
        let serve = async {
            let running = server.clone().serve(rmcp::transport::stdio()).await;
            let running =
                running.map_err(|error| Error::invalid(format!("no MCP client: {error}")))?;
            running.waiting().await.map(drop).map_err(|error| Error::internal(error.to_string()))
        };
        let signalled = async {
            while signals::check().is_ok() {
                tokio::time::sleep(SIGNAL_CHECK).await;
            }
        };
        let served = tokio::select! { served = serve => served, () = signalled => Ok(()) };
        server.ending.cancel();
        drop(server.busy.write().await);
        served
    });
    // Its reader of standard input may be blocked for good.
    runtime.shutdown_background();
    server.workshop.close(rm)?;
    served.map(|()| 0)
}
