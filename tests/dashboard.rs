//! The dashboard, over HTTP and in a browser.

use std::io::{Read, Write};
use std::net::TcpStream;

use tidemill::dashboard::Dashboard;
use tidemill::prelude::*;

use crate::stages::{graph_of, stage};
use crate::support::*;

const MARKUP: &str = "</script><img src=x onerror=\"document.body.replaceChildren()\">";

fn get(url: &str) -> String {
    let (address, path) = url.strip_prefix("http://").unwrap().split_once('/').unwrap();
    let (mut socket, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    write!(socket, "GET /{path} HTTP/1.1\r\nhost: {address}\r\nconnection: close\r\n\r\n").unwrap();
    socket.read_to_string(&mut answer).unwrap();
    answer
}

fn watched() -> (Dashboard, Runtime) {
    let dashboard = Dashboard::new().unwrap();
    (dashboard.clone(), limited("256MiB").observer(dashboard).build().unwrap())
}

#[test]
fn nothing_is_served_without_the_token_or_after_the_end() {
    let (dashboard, runtime) = watched();
    runtime.compute(delayed(|| 1).name("a secret").call(())).unwrap();
    let server = dashboard.serve(0).unwrap();
    let (top, token) =
        server.url().split_once("?token=").map(|(a, b)| (a.to_owned(), b.to_owned())).unwrap();
    assert!(top.starts_with("http://127.0.0.1:") && token != Dashboard::new().unwrap().token());
    for query in ["", "?window=0", "?token=&window=0", &format!("?token={}&window=0", &token[1..])]
    {
        assert!(get(&format!("{top}{query}")).starts_with("HTTP/1.1 403"), "{query}");
    }
    assert!(get(&format!("{}&window=0", server.url())).contains("a secret"));
    let port = top.trim_end_matches('/').rsplit(':').next().unwrap().parse().unwrap();
    assert_mentions(&dashboard.serve(port).unwrap_err(), &["cannot serve the dashboard", "in use"]);
    drop(server);
    drop(dashboard.serve(port).unwrap());
}

#[test]
fn a_million_tasks_and_many_jobs_make_a_small_page() {
    let ((dashboard, runtime), dir) = (watched(), tempfile::tempdir().unwrap());
    runtime.start(graph_of(stage("tiny", 1_000_000, |_| Ok(())))).wait().unwrap();
    for n in 0..30_000 {
        runtime.compute(delayed(|| ()).name(format!("call {n}")).call(())).unwrap();
    }
    let (server, report) = (dashboard.serve(0).unwrap(), dir.path().join("report.html"));
    let live = get(&format!("{}&window=0", server.url()));
    dashboard.report(&report).unwrap();
    assert!(live.contains(r#""tasks":1030000"#));
    assert!(
        live.len() < 300_000 && bytes_in(&report) < 1_500_000,
        "{} and {}",
        live.len(),
        bytes_in(&report)
    );
}

#[test]
fn a_report_replaces_only_a_report() {
    let (dashboard, dir) = (Dashboard::new().unwrap(), tempfile::tempdir().unwrap());
    let path = dir.path().join("page.html");
    (0..2).for_each(|_| dashboard.report(&path).unwrap());
    std::fs::write(&path, "<!doctype html>\n<p>A page of the user's own, which is no shorter.")
        .unwrap();
    assert_mentions(&dashboard.report(&path).unwrap_err(), &["page.html", "exists"]);
}

#[test]
fn a_browser_shows_the_live_page_and_the_report_with_markup_as_text() {
    let ((dashboard, runtime), dir) = (watched(), tempfile::tempdir().unwrap());
    let tenant = runtime.group(MARKUP).build().unwrap();
    let slow = stage(MARKUP, 1, |_| {
        std::thread::sleep(std::time::Duration::from_millis(200));
        Err(tidemill::Error::invalid(MARKUP))
    });
    tenant.start(graph_of(slow)).wait().unwrap_err();
    runtime.compute(Bag::range(0..1000u64).sum()).unwrap();
    let (server, report) = (dashboard.serve(0).unwrap(), dir.path().join("report.html"));
    dashboard.report(&report).unwrap();

    for (url, status) in
        [(server.url(), ">idle<"), (&format!("file://{}", report.display()), ">report of ")]
    {
        let Some(page) = in_browser(url) else { return };
        let shown = page.split_once("<body>").unwrap().1.split_once("<script").unwrap().0;
        let part = |id: &str| {
            shown.split_once(&format!("id=\"{id}\"")).unwrap().1.split_once("</section>").unwrap().0
        };
        assert!(
            shown.contains(status)
                && shown.contains("1 finished, 1 failed")
                && !shown.contains("<img"),
            "{shown}"
        );
        for id in ["stages", "graph", "jobs", "errors"] {
            assert!(part(id).contains("&lt;/script&gt;&lt;img src=x"), "{id}: {}", part(id));
        }
    }
}
