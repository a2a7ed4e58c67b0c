//! Sends a query's rows as JSON Lines, no faster than the client reads them.
//!
//! A row is an object. Other lines are arrays: `["progress", done, total]` while the client waits,
//! and at the end `["rows", count]` or `["error", text]`.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::json;
use tidemill::dashboard::actix_web::http::StatusCode;
use tidemill::dashboard::actix_web::rt::time::timeout;
use tidemill::dashboard::actix_web::{HttpResponse, web};
use tidemill::frame::Stream;
use tidemill::frame::arrow::array::RecordBatch;
use tidemill::frame::arrow::json::writer::{LineDelimited, WriterBuilder};
use tidemill::{Error, ErrorKind, Result};

const PROGRESS_EVERY: Duration = Duration::from_millis(250);

/// Bounds the text that is held for a client, and the time that it keeps others waiting.
const VALUES_AT_ONCE: usize = 4096;

/// Dropping this cancels the query.
struct Answer {
    batches: Stream,
    unsent: Option<RecordBatch>,
    rows: usize,
    has_ended: bool,
}

fn line(value: serde_json::Value) -> Vec<u8> {
    format!("{value}\n").into()
}

fn failure(error: Error) -> Vec<u8> {
    line(json!(["error", error.to_string()]))
}

impl Answer {
    async fn next_lines(&mut self) -> Result<Vec<u8>> {
        let batch = match self.unsent.take() {
            Some(batch) => batch,
            None => match timeout(PROGRESS_EVERY, StreamExt::next(&mut self.batches)).await {
                Ok(Some(batch)) => batch?,
                Ok(None) => {
                    self.has_ended = true;
                    return Ok(line(json!(["rows", self.rows])));
                }
                Err(_) => {
                    let progress = self.batches.progress();
                    return Ok(line(json!([
                        "progress",
                        progress.tasks_done,
                        progress.tasks_total
                    ])));
                }
            },
        };
        let now = VALUES_AT_ONCE.div_ceil(batch.num_columns().max(1)).min(batch.num_rows());
        self.unsent = (now < batch.num_rows()).then(|| batch.slice(now, batch.num_rows() - now));
        self.rows += now;
        let mut writer =
            WriterBuilder::new().with_explicit_nulls(true).build::<_, LineDelimited>(Vec::new());
        writer
            .write(&batch.slice(0, now))
            .map_err(|cause| Error::wrap(ErrorKind::Invalid, cause))?;
        Ok(writer.into_inner())
    }
}

/// An error that comes before the first line also sets the status.
pub async fn respond(batches: Result<Stream>) -> HttpResponse {
    let start = async {
        let mut answer = Answer { batches: batches?, unsent: None, rows: 0, has_ended: false };
        Result::Ok((answer.next_lines().await?, answer))
    };
    let (first, answer) = match start.await {
        Ok(started) => started,
        Err(error) => {
            return HttpResponse::build(status(&error))
                .content_type("application/jsonl")
                .body(failure(error));
        }
    };
    let rest = stream::unfold(Some(answer), async |answer| {
        let mut answer = answer.filter(|answer| !answer.has_ended)?;
        Some(match answer.next_lines().await {
            Ok(lines) => (lines, Some(answer)),
            Err(error) => (failure(error), None),
        })
    });
    let lines =
        stream::iter([first]).chain(rest).map(|lines| Ok::<_, Infallible>(web::Bytes::from(lines)));
    HttpResponse::Ok().content_type("application/jsonl").streaming(lines)
}

fn status(error: &Error) -> StatusCode {
    match error.kind() {
        ErrorKind::Invalid => StatusCode::BAD_REQUEST,
        ErrorKind::Busy => StatusCode::TOO_MANY_REQUESTS,
        ErrorKind::Memory | ErrorKind::Spill => StatusCode::INSUFFICIENT_STORAGE,
        ErrorKind::Deadline => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
