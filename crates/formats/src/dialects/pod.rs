//! What the files of tools for Kubernetes have in common.

use indexmap::IndexMap;
use towline_core::{Bytes, Job, job::StartIn};

use crate::{
    Document, Draft, Places,
    reader::Reader,
    tree::{MAX_EXPANDED_TEXT, Node, Value},
};

pub type Variables = IndexMap<String, Option<String>>;

/// Its code is in its image, and it has its name to itself.
pub fn job() -> Job {
    Job { start_in: StartIn::Image, unique: true, ..Job::default() }
}

/// `places` says where the file has the job's keys.
pub fn draft(job: Job, document: &Node, places: Places, reader: &mut Reader) -> Document {
    if reader.substituted > MAX_EXPANDED_TEXT {
        let most = Bytes(MAX_EXPANDED_TEXT as u64);
        reader.error::<()>(
            &document.span,
            &format!("references to variables add more than {most} to the file; use fewer"),
        );
    }
    Document::Job(Box::new(Draft { job, document: Some(document.clone()), places, ..Draft::default() }))
}

/// From a map, from `- {name: KEY, value: V}` and from `- KEY: V`.
pub fn variables(node: &Node, reader: &mut Reader) -> Variables {
    let mut all = Variables::new();
    for item in node.items() {
        let pair = item.get("name").zip(item.get("value")).filter(|_| matches!(node.value, Value::List(_)));
        let entries = match pair {
            Some((name, value)) => reader.text(name).map(|name| (name, value)).into_iter().collect::<Vec<_>>(),
            None => {
                reader.entries(item, "- KEY: value").iter().map(|entry| (entry.key.to_string(), &entry.value)).collect()
            }
        };
        for (name, node) in entries {
            if name == "CUDA_VISIBLE_DEVICES" {
                reader.warn(&node.span, "CUDA_VISIBLE_DEVICES is left out; the job sees the GPUs that it asks for");
            } else {
                let text = if matches!(node.value, Value::Null) { None } else { reader.text(node) };
                let value = expand(&text.unwrap_or_default(), &all, reader);
                all.insert(name, Some(value));
            }
        }
    }
    all
}

/// As Kubernetes does: `$(NAME)` becomes the variable's value if there is one, and `$$` becomes `$`.
pub fn expand(mut text: &str, variables: &Variables, reader: &mut Reader) -> String {
    let mut done = String::new();
    // Values that name each other can double with each line.
    while let Some((before, after)) = text.split_once('$').filter(|_| reader.substituted <= MAX_EXPANDED_TEXT) {
        let reference = after.strip_prefix('(').and_then(|rest| {
            let length = rest.find(|c: char| !c.is_alphanumeric() && !"_-.".contains(c))?;
            Some((variables.get(&rest[..length])?.as_deref()?, rest[length..].strip_prefix(')')?))
        });
        let (value, rest) = reference.unwrap_or(("$", after.strip_prefix('$').unwrap_or(after)));
        reader.substituted += value.len();
        done.extend([before, value]);
        text = rest;
    }
    done + text
}

/// Kubernetes takes a bare number as bytes, which nobody means by a small one.
pub fn memory(node: &Node, reader: &mut Reader) -> Option<Bytes> {
    let bytes = node.as_text().and_then(|text| text.trim().parse().ok()).filter(|bytes| *bytes >= 1 << 20);
    bytes.map(Bytes).or_else(|| reader.parsed(node)).filter(|memory| memory.0 > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_references_to_known_variables_are_expanded() {
        let variables: Variables = [("A".into(), Some("$(A)x".into()))].into();
        for (text, expanded) in [
            ("-$(A)-$(A)", "-$(A)x-$(A)x"),
            ("$$(A) $$$(A)", "$(A) $$(A)x"),
            ("$(B) $(date +%s) $A ${A} $(A $", "$(B) $(date +%s) $A ${A} $(A $"),
        ] {
            assert_eq!(expand(text, &variables, &mut Reader::default()), expanded);
        }
    }
}
