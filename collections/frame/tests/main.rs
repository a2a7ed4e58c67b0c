//! Tests against DataFusion's own engine and the TPC-H answers, which only this crate depends on.

mod oracle;
mod parquet;
mod tpch;

use tidemill_runtime::{LimitScope, Runtime};

fn limited(limit: &str) -> Runtime {
    Runtime::builder()
        .limit_scope(LimitScope::Ledger)
        .memory_limit(limit)
        .threads(2)
        .build()
        .unwrap()
}
