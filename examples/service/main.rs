//! A web service that answers queries over a gridded dataset and a table, for many clients on one memory limit.

mod answer;
#[path = "../common/mod.rs"]
mod common;
mod queries;

use std::collections::HashMap;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use queries::{Data, Grid, Sql};
use tidemill::dashboard::Dashboard;
use tidemill::dashboard::actix_web::{self, App, HttpRequest, HttpResponse, HttpServer, web};
use tidemill::prelude::*;
use tidemill::{Error, Metrics, Result};

/// Answers queries over a gridded dataset and a table, on loopback.
#[derive(Parser)]
struct Args {
    /// A NetCDF file, a Zarr store, or a glob in quotes, for /grid
    grid: PathBuf,
    /// CSV, JSON Lines, Parquet or Arrow files, which /sql knows as `t`
    table: PathBuf,
    /// By default any that is free
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// The names that a request may give as its X-Tenant; the first is for those that give none
    #[arg(long, value_delimiter = ',', default_value = "public,batch")]
    tenants: Vec<String>,
    /// How many queries a tenant may have at once
    #[arg(long, value_name = "N", default_value_t = 100)]
    jobs_max: usize,
    /// How long a query may take
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    timeout: u64,
    #[command(flatten)]
    limits: common::Limits,
}

struct Service {
    args: Args,
    data: Data,
    runtime: Runtime,
    tenants: HashMap<String, Runtime>,
    metrics: Metrics,
}

impl Service {
    /// Starts the query as a job of the request's tenant.
    async fn answer(
        &self,
        request: &HttpRequest,
        query: impl FnOnce(&Data) -> Result<DataFrame>,
    ) -> HttpResponse {
        let start = || {
            let name = request
                .headers()
                .get("x-tenant")
                .map(|name| String::from_utf8_lossy(name.as_bytes()));
            let name = name.as_deref().unwrap_or(&self.args.tenants[0]);
            let tenant = self
                .tenants
                .get(name)
                .ok_or_else(|| Error::invalid(format_args!("there is no tenant `{name}`")))?;
            tenant
                .with_timeout(Duration::from_secs(self.args.timeout))
                .scope(|| query(&self.data)?.stream())
        };
        answer::respond(start()).await
    }
}

async fn grid(
    service: web::Data<Service>,
    request: HttpRequest,
    query: web::Query<Grid>,
) -> HttpResponse {
    service.answer(&request, |data| query.frame(data)).await
}

async fn table(
    service: web::Data<Service>,
    request: HttpRequest,
    query: web::Query<Sql>,
) -> HttpResponse {
    service.answer(&request, |data| query.frame(data)).await
}

async fn metrics(service: web::Data<Service>) -> HttpResponse {
    HttpResponse::Ok()
        .content_type(Metrics::CONTENT_TYPE)
        .body(service.metrics.encode(&service.runtime))
}

fn serve(args: Args) -> Result<()> {
    let (dashboard, counts) = (Dashboard::new()?, Metrics::new());
    let runtime =
        args.limits.builder().observer(dashboard.clone()).observer(counts.clone()).build()?;
    let data = runtime.scope(|| Data::open(&args.grid, &args.table))?;
    let tenant =
        |name: &String| Ok((name.clone(), runtime.group(name).jobs_max(args.jobs_max).build()?));
    let tenants = args.tenants.iter().map(tenant).collect::<Result<_>>()?;

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, args.port))?;
    let (address, token) = (listener.local_addr()?, dashboard.token());
    println!("serving: http://{address}\ndashboard: http://{address}/dashboard?token={token}");

    let service = web::Data::new(Service { args, data, runtime, tenants, metrics: counts });
    let app = move || {
        App::new()
            .app_data(service.clone())
            .route("/grid", web::get().to(grid))
            .route("/sql", web::get().to(table))
            .route("/metrics", web::get().to(metrics))
            .service(dashboard.scope("/dashboard"))
    };
    // Without half-closed connections, a client that goes away drops its response at once, which cancels its job.
    let server = HttpServer::new(app)
        .h1_allow_half_closed(false)
        .tcp_nodelay(true)
        .workers(2)
        .shutdown_timeout(1);
    Ok(actix_web::rt::System::new().block_on(server.listen(listener)?.run())?)
}

fn main() -> ExitCode {
    common::exit_code(serve(Args::parse()))
}
