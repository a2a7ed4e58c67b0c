//! Folders that are named `column=value`, as Hive and Spark write them.

use std::path::{Component, Path, PathBuf};

use datafusion_common::ScalarValue;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tidemill_runtime::{Error, InputFile, storage};

use crate::fault::Res;

const NULL: &str = "__HIVE_DEFAULT_PARTITION__";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub fn folder_name(column: &str, value: Option<&str>) -> String {
    let escape = |text| utf8_percent_encode(text, ESCAPED).to_string();
    format!("{}={}", escape(column), value.map_or(NULL.into(), escape))
}

fn walk(dir: &Path, files: &mut Vec<PathBuf>) -> Res {
    for (path, is_dir) in storage::list(dir)? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if is_dir && (name.contains('=') || !name.starts_with(['.', '_'])) {
            walk(&path, files)?;
        } else if !name.starts_with(['.', '_']) {
            files.push(path);
        }
    }
    Ok(())
}

fn keys(path: &Path) -> Vec<(String, Option<String>)> {
    let unescape = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let folders = path.parent().into_iter().flat_map(Path::components);
    let pairs = folders.filter_map(|folder| folder.as_os_str().to_str()?.split_once('='));
    pairs.map(|(name, value)| (unescape(name), (value != NULL).then(|| unescape(value)))).collect()
}

/// Whole numbers, dates or booleans if all are written as such, and else text.
fn typed(texts: Vec<Option<String>>) -> Vec<ScalarValue> {
    use arrow::datatypes::DataType::{Boolean, Date32, Int64};
    let texts = Vec::from_iter(texts.into_iter().map(ScalarValue::Utf8View));
    let all_as = |of| {
        let exact = |text: &ScalarValue| {
            text.cast_to(&of).ok().filter(|value| value.to_string() == text.to_string())
        };
        texts.iter().map(exact).collect::<Option<Vec<_>>>()
    };
    [Int64, Date32, Boolean].into_iter().find_map(all_as).unwrap_or(texts)
}

/// A column, and its value for each file.
type Constant = (String, Vec<ScalarValue>);

/// The files of a glob or in a folder, and the columns that the folders on the way to them name.
pub fn list(pattern: &Path) -> Res<(Vec<PathBuf>, Vec<Constant>)> {
    let mut files = Vec::new();
    for path in InputFile::matching(pattern, |_, _| true)? {
        if storage::is_dir(&path) { walk(&path, &mut files)? } else { files.push(path) }
    }
    let is_glob = storage::is_glob(pattern);
    let is_fixed = |part: &Component<'_>| {
        !is_glob || !part.as_os_str().to_string_lossy().contains(['*', '?', '['])
    };
    let root: PathBuf = pattern.components().take_while(is_fixed).collect();
    let all =
        Vec::from_iter(files.iter().map(|path| keys(path.strip_prefix(&root).unwrap_or(path))));
    let Some(first) = all.first() else {
        return Err(Error::format(format_args!("{} holds no files", pattern.display())).into());
    };
    let names =
        |keys: &[(String, Option<String>)]| Vec::from_iter(keys.iter().map(|key| key.0.clone()));
    if let Some(odd) = all.iter().position(|keys| names(keys) != names(first)) {
        let (odd, first) = (files[odd].display(), files[0].display());
        return Err(Error::format(format_args!(
            "{odd} is not in folders of the same columns as {first}"
        ))
        .into());
    }
    let column = |(at, name): (usize, String)| {
        (
            name,
            typed(
                all.iter().map(|keys: &Vec<(String, Option<String>)>| keys[at].1.clone()).collect(),
            ),
        )
    };
    let columns = names(first).into_iter().enumerate().map(column).collect();
    Ok((files, columns))
}
