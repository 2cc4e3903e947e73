//! YAML and JSON as a tree in which every value keeps its place and its spelling.

use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
};

use granit_parser::{Event, Parser, ScalarStyle, ScanError, Tag};
use towline_core::value::words::quoted;

use crate::{Diagnostic, diagnostic::Span};

pub const MAX_DEPTH: usize = 32;
/// Values in a file, with each alias counted as all that it stands for. A sweep may list 100,000.
pub const MAX_VALUES: usize = 200_000;
/// Text in a file, likewise.
pub const MAX_EXPANDED_TEXT: usize = 4 << 20;

/// Cheap to clone, so that an alias shares what it names.
#[derive(Clone, Debug)]
pub struct Node {
    pub span: Span,
    pub value: Value,
    /// A scalar that is text even if it looks like a number.
    pub is_quoted: bool,
}

#[derive(Clone, Debug)]
pub enum Value {
    Null,
    /// Any other scalar, as written: `010`, `1.10` and `no` are not interpreted here.
    Text(Rc<str>),
    List(Rc<[Node]>),
    Map(Rc<[Entry]>),
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: Rc<str>,
    pub key_span: Span,
    pub value: Node,
}

impl Node {
    /// A list, whose brackets may be left out around a single item.
    pub fn items(&self) -> &[Self] {
        if let Value::List(items) = &self.value { items } else { std::slice::from_ref(self) }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.entries().iter().find(|entry| *entry.key == *key).map(|entry| &entry.value)
    }

    /// What a key of a map holds, if that is one value.
    pub fn text_of(&self, key: &str) -> Option<&str> {
        self.get(key)?.as_text()
    }

    /// Those of a map, and none for anything else.
    pub fn entries(&self) -> &[Entry] {
        if let Value::Map(entries) = &self.value { entries } else { &[] }
    }

    pub fn is_map(&self) -> bool {
        matches!(self.value, Value::Map(_))
    }

    pub fn is_list(&self) -> bool {
        matches!(self.value, Value::List(_))
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    /// Whether it is this word, in any letter case.
    pub fn is(&self, word: &str) -> bool {
        self.as_text().is_some_and(|text| text.eq_ignore_ascii_case(word))
    }

    /// A map of these entries, in this one's place.
    pub fn with(&self, entries: impl IntoIterator<Item = Entry>) -> Self {
        Self { value: Value::Map(entries.into_iter().collect()), ..self.clone() }
    }

    pub fn size(&self) -> Size {
        let one = |text| Size { values: 1, text };
        match &self.value {
            Value::Null => one(0),
            Value::Text(text) => one(text.len()),
            Value::List(items) => items.iter().map(Self::size).fold(one(0), Size::plus),
            Value::Map(entries) => {
                entries.iter().map(|entry| one(entry.key.len()).plus(entry.value.size())).fold(one(0), Size::plus)
            }
        }
    }

    pub fn as_text(&self) -> Option<&str> {
        if let Value::Text(text) = &self.value { Some(text) } else { None }
    }

    /// The place of the deepest key of `path` that exists.
    pub fn locate(&self, path: &[String]) -> Span {
        let (mut node, mut span) = (self, self.span.start..self.span.start + 1);
        for key in path {
            let Some(entry) = node.entries().iter().find(|entry| *entry.key == **key) else { break };
            (node, span) = (&entry.value, entry.key_span.clone());
        }
        span
    }
}

/// The documents of a file, without the empty ones.
pub fn parse(text: &str) -> Result<Vec<Node>, Diagnostic> {
    let mut builder = Builder { text, ..Builder::default() };
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| syntax_error(text, &error))?;
        builder.take(event, span.byte_range().unwrap_or_default())?;
    }
    Ok(builder.documents.into_iter().filter(|document| !document.is_null()).collect())
}

fn syntax_error(text: &str, error: &ScanError) -> Diagnostic {
    let at = text.floor_char_boundary(error.marker().byte_offset().unwrap_or(0));
    let start = text[..at].rfind('\n').map_or(0, |end| end + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    let info = error.info();
    if info.contains("nesting") || info.contains("recursion") {
        return too_deep(at..at + 1);
    }
    let help = if line.trim_start_matches(' ').starts_with('\t') {
        "indent with spaces; YAML does not allow tabs there"
    } else if follows_tab_alone(&text[..start]) {
        "take the tabs out of the blank line above, since they end the text that it is in"
    } else if line.starts_with("```") {
        "take out the ``` lines, which are Markdown's"
    } else if text[..at].lines().rev().take(2).chain([line]).any(|near| near.contains('\u{a0}')) {
        "there is a no-break space here or just before, as in text from a web page; type a plain one"
    } else if text[at..].starts_with(['*', '@']) {
        "put quotes around a value that begins with `*` or `@`, as in \"*/5 * * * *\""
    } else if info.contains("mapping values") {
        "check the indentation, and put quotes around a value that holds `: `"
    } else {
        "check the indentation, brackets and quotes here and on the line before"
    };
    Diagnostic::new(format!("not valid YAML: {info}"), Some(at..at + 1)).help(help)
}

/// Whether one of the blank lines and comments at its end begins with a tab.
fn follows_tab_alone(before: &str) -> bool {
    let says_nothing = |line: &&str| matches!(line.trim_start().chars().next(), None | Some('#'));
    before.lines().rev().take_while(says_nothing).any(|line| line.trim_start_matches(' ').starts_with('\t'))
}

pub fn too_deep(span: Span) -> Diagnostic {
    Diagnostic::new(format!("the file is nested more than {MAX_DEPTH} levels deep"), Some(span))
        .help("a job needs three levels at most")
}

#[derive(Clone, Copy, Default)]
pub struct Size {
    values: usize,
    text: usize,
}

impl Size {
    pub fn plus(self, other: Self) -> Self {
        Self { values: self.values + other.values, text: self.text + other.text }
    }

    pub fn is_within_limits(self) -> bool {
        self.values <= MAX_VALUES && self.text <= MAX_EXPANDED_TEXT
    }
}

/// A list or map whose end has not come yet. A map's keys and values take turns.
struct Open {
    is_map: bool,
    start: usize,
    anchor: usize,
    items: Vec<Node>,
    size_before: Size,
    depth: usize,
}

#[derive(Default)]
struct Builder<'a> {
    text: &'a str,
    open: Vec<Open>,
    /// With the size and depth of each.
    anchors: HashMap<usize, (Node, Size, usize)>,
    size: Size,
    documents: Vec<Node>,
}

impl Builder<'_> {
    fn take(&mut self, event: Event<'_>, span: Span) -> Result<(), Diagnostic> {
        check_tag(event.tag(), &span)?;
        match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let is_quoted = !matches!(style, ScalarStyle::Plain { .. }) || tag.is_some();
                let is_null = !is_quoted && ["", "~", "null", "Null", "NULL"].contains(&&*value);
                let size = Size { values: 1, text: value.len() };
                self.grow(size, &span)?;
                let value = if is_null { Value::Null } else { Value::Text(value.into()) };
                self.add(Node { span, value, is_quoted }, anchor_id, size, 0);
            }
            Event::Alias { anchor_id, .. } => {
                let within_itself =
                    || Diagnostic::new("this alias is inside the value that it names", Some(span.clone()));
                let (node, size, depth) = self.anchors.get(&anchor_id).cloned().ok_or_else(within_itself)?;
                if self.open.len() + depth > MAX_DEPTH {
                    return Err(too_deep(span));
                }
                self.grow(size, &span)?;
                self.add(Node { span, ..node }, 0, size, depth);
            }
            Event::SequenceStart { anchor_id: anchor, .. } | Event::MappingStart { anchor_id: anchor, .. } => {
                if self.open.len() == MAX_DEPTH {
                    return Err(too_deep(span));
                }
                let is_map = matches!(event, Event::MappingStart { .. });
                let open =
                    Open { is_map, start: span.start, anchor, items: Vec::new(), size_before: self.size, depth: 1 };
                self.open.push(open);
                self.grow(Size { values: 1, text: 0 }, &span)?;
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                let open = self.open.pop().expect("the parser balances its events");
                let value = if open.is_map {
                    Value::Map(self.entries(&open.items)?.into())
                } else {
                    Value::List(open.items.into())
                };
                let before = open.size_before;
                let size = Size { values: self.size.values - before.values, text: self.size.text - before.text };
                self.add(Node { span: open.start..span.end, value, is_quoted: false }, open.anchor, size, open.depth);
            }
            _ => {}
        }
        Ok(())
    }

    fn grow(&mut self, by: Size, span: &Span) -> Result<(), Diagnostic> {
        self.size = self.size.plus(by);
        if self.size.is_within_limits() {
            return Ok(());
        }
        let message = format!("with its aliases expanded, the file has more than {MAX_VALUES} values or 4 MiB of text");
        Err(Diagnostic::new(message, Some(span.clone()))
            .help("use fewer aliases, and ranges such as 1..1000 for long sweeps"))
    }

    fn add(&mut self, node: Node, anchor: usize, size: Size, depth: usize) {
        if anchor != 0 {
            self.anchors.insert(anchor, (node.clone(), size, depth));
        }
        match self.open.last_mut() {
            Some(parent) => {
                parent.depth = parent.depth.max(depth + 1);
                parent.items.push(node);
            }
            None => self.documents.push(node),
        }
    }

    /// Pairs up a map's items and applies its merge keys. Its own keys win over merged ones.
    fn entries(&self, items: &[Node]) -> Result<Vec<Entry>, Diagnostic> {
        let (mut own, mut merged, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
        for [key, value] in items.as_chunks().0 {
            let wrong = |message: &str, node: &Node| Diagnostic::new(message, Some(node.span.clone()));
            let name: Rc<str> = match &key.value {
                Value::Text(text) => text.clone(),
                Value::Null => self.text.get(key.span.clone()).unwrap_or_default().into(),
                _ => {
                    let help = "put quotes around a value that starts with `{` or `[`";
                    return Err(wrong("a key must be text", key).help(help));
                }
            };
            if &*name == "<<" && !key.is_quoted {
                for source in value.items() {
                    let Value::Map(entries) = &source.value else { return Err(wrong("`<<` merges maps only", source)) };
                    merged.extend(entries.iter().cloned());
                }
            } else if seen.insert(name.clone()) {
                let span = if value.span.is_empty() { key.span.clone() } else { value.span.clone() };
                own.push(Entry { key: name, key_span: key.span.clone(), value: Node { span, ..value.clone() } });
            } else {
                return Err(wrong(&format!("duplicate key {}", quoted(&name)), key).help("keep one of the two"));
            }
        }
        merged.retain(|entry| seen.insert(entry.key.clone()));
        merged.extend(own);
        Ok(merged)
    }
}

/// A tag would be dropped without a trace, as would the `!` of `run: ! grep x`.
fn check_tag(tag: Option<&Tag>, span: &Span) -> Result<(), Diagnostic> {
    let is_known = |tag: &Tag| matches!(tag.core_suffix(), Some("str" | "int" | "float" | "bool" | "map" | "seq"));
    let Some(tag) = tag.filter(|tag| !is_known(tag)) else { return Ok(()) };
    let message = format!("the YAML tag {} has no meaning here", quoted(&tag.original()));
    Err(Diagnostic::new(message, Some(span.clone())).help("put quotes around a value that starts with `!`"))
}
