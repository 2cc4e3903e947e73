//! Errors in a file, shown as a compiler shows them.

use std::{fmt, ops::Range};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

use crate::Source;

/// More than this many are counted but not shown.
const MOST_SHOWN: usize = 20;

/// Bytes of the source text.
pub type Span = Range<usize>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub message: String,
    pub help: Option<String>,
    span: Option<Span>,
}

impl Diagnostic {
    pub fn new(message: impl Into<String>, span: Option<Span>) -> Self {
        Self { message: message.into(), help: None, span }
    }

    /// From `cause; cure`, the form of the model's own messages.
    pub fn from_sentence(sentence: &str, span: Option<Span>) -> Self {
        let outside_quotes = |(at, _): &(usize, &str)| sentence[..*at].matches('`').count().is_multiple_of(2);
        match sentence.match_indices("; ").find(outside_quotes) {
            Some((at, _)) => Self::new(&sentence[..at], span).help(&sentence[at + 2..]),
            None => Self::new(sentence, span),
        }
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }
}

/// All that is wrong with one file.
#[derive(Debug)]
pub struct Invalid {
    source: Source,
    pub diagnostics: Vec<Diagnostic>,
    unshown: usize,
}

impl Invalid {
    pub(crate) fn new(source: Source, mut diagnostics: Vec<Diagnostic>) -> Self {
        diagnostics.sort_by_key(|diagnostic| diagnostic.span.as_ref().map(|span| span.start));
        diagnostics.dedup();
        let unshown = diagnostics.len().saturating_sub(MOST_SHOWN);
        diagnostics.truncate(MOST_SHOWN);
        Self { source, diagnostics, unshown }
    }

    /// The line and column, both from 1.
    pub fn place(&self, diagnostic: &Diagnostic) -> Option<(usize, usize)> {
        let before = &self.source.text()[..self.mark(diagnostic)?.start];
        Some((before.matches('\n').count() + 1, before.chars().rev().take_while(|c| *c != '\n').count() + 1))
    }

    /// The part of the span's first line to underline.
    fn mark(&self, diagnostic: &Diagnostic) -> Option<Span> {
        let (text, span) = (self.source.text(), diagnostic.span.as_ref()?);
        let start = text.floor_char_boundary(span.start.min(text.trim_end_matches('\n').len()));
        let line = text[start..text.floor_char_boundary(span.end).max(start)].lines().next().unwrap_or_default();
        Some(start..start + line.floor_char_boundary(200))
    }

    /// One line for each error, without the source text.
    pub fn brief(&self) -> String {
        let line = |diagnostic: &Diagnostic| {
            let place =
                self.place(diagnostic).map(|(line, column)| format!("{}:{line}:{column}: ", self.source.name()));
            let help = diagnostic.help.as_ref().map(|help| format!("; {help}"));
            format!("{}{}{}", place.unwrap_or_default(), diagnostic.message, help.unwrap_or_default())
        };
        self.diagnostics.iter().map(line).collect::<Vec<_>>().join("\n")
    }

    /// With colour codes, for a stream that strips them where they are not wanted.
    pub fn styled(&self) -> String {
        self.render(&Renderer::styled())
    }

    fn render(&self, renderer: &Renderer) -> String {
        let report = |diagnostic: &Diagnostic| {
            let mut group = Group::with_title(Level::ERROR.primary_title(diagnostic.message.as_str()));
            if let Some(mark) = self.mark(diagnostic) {
                let snippet = Snippet::source(self.source.text()).path(self.source.name());
                group = group.element(snippet.annotation(AnnotationKind::Primary.span(mark)));
            }
            let help = diagnostic.help.as_deref().map(|help| Level::HELP.message(help));
            renderer.render(&[group.elements(help)])
        };
        let mut reports: Vec<String> = self.diagnostics.iter().map(report).collect();
        reports.extend((self.unshown > 0).then(|| format!("and {} more", self.unshown)));
        reports.join("\n\n")
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.render(&Renderer::plain()))
    }
}

impl std::error::Error for Invalid {}
