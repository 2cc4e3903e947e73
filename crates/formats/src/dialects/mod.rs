//! The dialects of job files. A new one is a module and a line in [`DIALECTS`].

pub mod cloudai;
mod gpuctl;
mod kubr;
mod pod;
mod towline;

use std::str::FromStr;

use towline_core::{BadValue, words::not_one_of};

use crate::{Document, reader::Reader, tree::Node};

#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    name: &'static str,
    recognises: fn(&Node) -> bool,
    read: fn(&Node, &mut Reader) -> Document,
}

/// Tried in order. Towline's own comes last and takes every file, so that a misspelt one gets its errors.
const DIALECTS: &[Dialect] = &[
    Dialect { name: "cloudai", recognises: cloudai::recognises, read: cloudai::read },
    Dialect { name: "gpuctl", recognises: gpuctl::recognises, read: gpuctl::read },
    Dialect { name: "kubr", recognises: kubr::recognises, read: kubr::read },
    Dialect { name: "towline", recognises: |_| true, read: towline::read },
];

pub fn dialect_names() -> Vec<&'static str> {
    DIALECTS.iter().map(|dialect| dialect.name).collect()
}

impl Dialect {
    pub(crate) fn recognise(document: &Node) -> Self {
        *DIALECTS.iter().find(|dialect| (dialect.recognises)(document)).expect("the last dialect takes every file")
    }

    pub(crate) fn read(self, document: &Node, reader: &mut Reader) -> Document {
        (self.read)(document, reader)
    }
}

impl FromStr for Dialect {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let found = DIALECTS.iter().find(|dialect| dialect.name.eq_ignore_ascii_case(text));
        found.copied().ok_or_else(|| not_one_of(text, "format that this version reads", &dialect_names()))
    }
}
