//! Serves the page and its data, to requests that have the token.

use std::net::{Ipv4Addr, TcpListener};
use std::thread::JoinHandle;
use std::time::Duration;

use actix_web::dev::ServerHandle;
use actix_web::http::header;
use actix_web::{App, HttpResponse, HttpServer, Scope, web};
use serde::Deserialize;
use subtle::ConstantTimeEq;
use tidemill_runtime::{Error, Result, block_on};

use crate::{Dashboard, page};

#[derive(Deserialize)]
struct Query {
    #[serde(default)]
    token: String,
    /// Asks for the data of so many seconds, or of all for 0, and not for the page.
    window: Option<u32>,
    #[serde(default)]
    job: u64,
}

/// A dashboard's own server. Dropping it stops it, and joins its threads.
#[derive(Debug)]
#[must_use = "the server stops when this is dropped"]
pub struct Server {
    url: String,
    handle: ServerHandle,
    thread: Option<JoinHandle<()>>,
}

impl Dashboard {
    fn answer(&self, query: &Query) -> HttpResponse {
        if !bool::from(query.token.as_bytes().ct_eq(self.token.as_bytes())) {
            let text =
                "This page needs the token that is in the address which its program printed.\n";
            return HttpResponse::Forbidden().content_type("text/plain").body(text);
        }
        let (kind, body) = match query.window {
            None => ("text/html; charset=utf-8", page::html(None)),
            Some(seconds) => {
                let window = (seconds > 0).then(|| Duration::from_secs(seconds.into()));
                let view = self.history.lock().view(window, Some(query.job));
                ("application/json", page::json(&view))
            }
        };
        let Ok(body) = body else { return HttpResponse::InternalServerError().finish() };
        HttpResponse::Ok()
            .content_type(kind)
            .insert_header((header::CACHE_CONTROL, "no-store"))
            .insert_header((header::REFERRER_POLICY, "no-referrer"))
            .insert_header((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
            .insert_header((header::X_FRAME_OPTIONS, "DENY"))
            .body(body)
    }

    /// The page at `path`, for an actix-web `App`. Its address needs `?token=` and the [token](Self::token).
    pub fn scope(&self, path: &str) -> Scope {
        let dashboard = self.clone();
        let answer = move |query: web::Query<Query>| std::future::ready(dashboard.answer(&query));
        web::scope(path).service(web::resource(["", "/"]).get(answer))
    }

    /// Serves the page on 127.0.0.1, from threads of its own. Port 0 takes any that is free.
    ///
    /// # Errors
    /// If the port is in use.
    pub fn serve(&self, port: u16) -> Result<Server> {
        let start = || {
            let (listener, dashboard) =
                (TcpListener::bind((Ipv4Addr::LOCALHOST, port))?, self.clone());
            let url = format!("http://{}/?token={}", listener.local_addr()?, self.token);
            let server = HttpServer::new(move || App::new().service(dashboard.scope("")));
            let server = server.workers(1).disable_signals().listen(listener)?.run();
            let handle = server.handle();
            let run = move || _ = actix_web::rt::System::new().block_on(server);
            let thread = std::thread::Builder::new().name("dashboard".into()).spawn(run)?;
            std::io::Result::Ok(Server { url, handle, thread: Some(thread) })
        };
        start().map_err(|cause| {
            Error::from(cause).context(format_args!("cannot serve the dashboard on port {port}"))
        })
    }
}

impl Server {
    /// The page's address, with its token.
    pub fn url(&self) -> &str {
        &self.url
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = block_on(self.handle.stop(false), None);
        self.thread.take().map(JoinHandle::join);
    }
}
