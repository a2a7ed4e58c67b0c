//! Finds its way through Thrift's compact protocol, in which footers and page headers are written.

use std::io::BufRead;

use super::runs::varint;

pub const I32: u8 = 5;
pub const I64: u8 = 6;
pub const LIST: u8 = 9;
pub const STRUCT: u8 = 12;
const DEPTH_MAX: u8 = 32;

/// Goes through Thrift values. Its methods give `None` for what is not one.
pub struct Walker<R> {
    reader: R,
    window: Vec<u8>,
    at: usize,
    /// Where the window starts in the file.
    start: u64,
}

impl<R: BufRead> Iterator for Walker<R> {
    type Item = u8;

    #[inline(always)]
    fn next(&mut self) -> Option<u8> {
        while self.at >= self.window.len() {
            self.refill()?;
        }
        self.at += 1;
        Some(self.window[self.at - 1])
    }
}

impl<R: BufRead> Walker<R> {
    /// `reader` is at the place `start` of its file.
    pub fn new(reader: R, start: u64) -> Self {
        Self { reader, window: Vec::new(), at: 0, start }
    }

    #[cold]
    fn refill(&mut self) -> Option<()> {
        (self.at, self.start) =
            (self.at - self.window.len(), self.start + self.window.len() as u64);
        self.reader.fill_buf().ok()?.clone_into(&mut self.window);
        self.reader.consume(self.window.len());
        (!self.window.is_empty()).then_some(())
    }

    pub fn place(&self) -> u64 {
        self.start + self.at as u64
    }

    pub fn integer(&mut self) -> Option<i64> {
        varint(self).map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    /// The length of a list, and the type of its elements.
    pub fn list(&mut self) -> Option<(u64, u8)> {
        let head = self.next()?;
        Some((if head >> 4 == 15 { varint(self)? } else { (head >> 4).into() }, head & 15))
    }

    /// Calls `visit` with the id and the type of each field of a struct, for it to go through.
    pub fn fields(
        &mut self,
        mut visit: impl FnMut(&mut Self, i64, u8) -> Option<()>,
    ) -> Option<()> {
        let mut id = 0i64;
        while let head @ 1.. = self.next()? {
            id = if head >> 4 == 0 { self.integer()? } else { id.checked_add((head >> 4).into())? };
            visit(self, id, head & 15)?;
        }
        Some(())
    }

    pub fn skip(&mut self, of: u8, depth: u8) -> Option<()> {
        // A boolean takes a byte in a list, and none as a field.
        let element = |this: &mut Self, of: u8| this.skip(if of < 3 { 3 } else { of }, depth + 1);
        let bytes = match of {
            _ if depth > DEPTH_MAX => return None,
            1 | 2 => 0,
            3 => return self.next().map(drop),
            4..=I64 => return varint(self).map(drop),
            7 => return self.nth(7).map(drop),
            8 => u32::try_from(varint(self)?).ok()? as usize,
            LIST | 10 => {
                let (len, of) = self.list()?;
                return (0..len).try_for_each(|_| element(self, of));
            }
            11 => {
                let len = varint(self)?;
                let both = if len > 0 { self.next()? } else { 0 };
                return (0..len).try_for_each(|_| {
                    element(self, both >> 4).and_then(|()| element(self, both & 15))
                });
            }
            STRUCT => return self.fields(|this, _, of| this.skip(of, depth + 1)),
            13 => return self.nth(15).map(drop),
            _ => return None,
        };
        self.at += bytes;
        // Many strings in a row must not run on past the end unseen.
        while self.at > self.window.len() {
            self.refill()?;
        }
        Some(())
    }
}
