//! How values show themselves in an evcxr notebook.

use tidemill_runtime::{Graph, Runtime};

/// A value that a Jupyter notebook with the [evcxr](https://github.com/evcxr/evcxr) kernel can show. It is in
/// the prelude, so a cell only has to end in such a value. Showing a lazy value computes nothing.
///
/// ```
/// # #[cfg(feature = "bag")] {
/// use tidemill::prelude::*;
///
/// let (kind, content) = Bag::range(0..9).sum().graph()?.to_mime();
/// assert!(kind == "image/svg+xml" && content.contains("<svg"));
/// # }
/// # Ok::<(), tidemill::Error>(())
/// ```
pub trait Notebook {
    /// Its media type, and its content on one line.
    fn to_mime(&self) -> (&'static str, String);

    /// What evcxr calls.
    fn evcxr_display(&self) {
        let (kind, content) = self.to_mime();
        println!("EVCXR_BEGIN_CONTENT {kind}\n{content}\nEVCXR_END_CONTENT");
    }
}

/// On one line, so that no text of a user's can end the content.
fn as_text(value: &dyn std::fmt::Display) -> (&'static str, String) {
    let mut html = String::from("<pre>");
    for letter in value.to_string().chars() {
        match letter {
            '&' | '<' | '>' | '\n' | '\r' => html += &format!("&#{};", u32::from(letter)),
            _ => html.push(letter),
        }
    }
    ("text/html", html + "</pre>")
}

macro_rules! shown_as_text {
    ($($(#[$when:meta])? $(for <$T:ident>)? {$Type:ty})+) => {$(
        $(#[$when])?
        impl$(<$T>)? Notebook for $Type {
            fn to_mime(&self) -> (&'static str, String) {
                as_text(self)
            }
        }
    )+};
}

shown_as_text! {
    {Runtime}
    #[cfg(feature = "delayed")] for <T> {tidemill_delayed::Delayed<T>}
    #[cfg(feature = "bag")] for <T> {tidemill_bag::Bag<T>}
    #[cfg(feature = "array")] {tidemill_array::Array}
    #[cfg(feature = "array")] {tidemill_array::Values}
    #[cfg(feature = "dataset")] {tidemill_dataset::Dataset}
    #[cfg(feature = "dataset")] {tidemill_dataset::DataArray}
    #[cfg(feature = "dataset")] {tidemill_dataset::Field}
    #[cfg(feature = "frame")] {tidemill_frame::DataFrame}
    #[cfg(feature = "frame")] {tidemill_frame::Table}
}

/// Its picture, or its table of stages if it is too large to draw.
impl Notebook for Graph {
    fn to_mime(&self) -> (&'static str, String) {
        self.to_svg()
            .map_or_else(|_| as_text(self), |svg| ("image/svg+xml", svg.replace(['\n', '\r'], " ")))
    }
}

#[cfg(feature = "dataset")]
impl Notebook for crate::Figure {
    fn to_mime(&self) -> (&'static str, String) {
        ("image/png", base64::Engine::encode(&base64::prelude::BASE64_STANDARD, self.png()))
    }
}
