//! The way that a file was saved changes nothing, or a message says what did.

use std::{collections::BTreeSet, path::Path};

use serde_json::Value;

use super::{Sample, describe, own_samples, samples_in};
use crate::{Dialect, Source, dialect_names, env_file};

/// Their values are fixed words or amounts in every dialect.
const KEYWORD_KEYS: &str = "kind type priority runtime image_pull start_in ib engine approval protocol scheduler \
    gres_style launch operator effect backend provider infra cloud mode store execution network_tier \
    load_balancing_policy spot_policy stop_criteria on_events backends method format metric trace test_template_name \
    agent subtest_name memory cpu cpus disk size max_duration stop_duration keep_warm check_every spill_after spot \
    use_spot auth enabled read_only auto_terminate install_roar glaas_creds preemptible goal";
/// Fixed words that no key points to. They are looked for only in our samples, whose scripts have none.
const KEYWORDS: [&str; 10] =
    ["docker:", "nvidia:", "us-west-2a", ":ro", "env://", "file://", "literal://", "s3://", "\"true\"", "\"false\""];

fn read(sample: &Sample, bytes: &[u8]) -> Result<(Value, Vec<String>), String> {
    sample.source(bytes).and_then(|source| describe(&source)).map_err(|error| error.brief())
}

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

fn each_line(text: &str, change: impl Fn(&str) -> String) -> String {
    text.lines().map(|line| change(line) + "\n").collect()
}

/// Without the blanks at the ends of a script's lines, which are the script's own.
fn trimmed(value: &Value) -> String {
    let lines: Vec<String> =
        value.to_string().split("\\n").map(|line| line.replace("\\t", " ").trim_end().into()).collect();
    lines.join("\n").replace(" \"", "\"")
}

fn check_encodings(sample: &Sample) {
    let (text, name) = (sample.text.replace("\r\n", "\n"), sample.path.display());
    let (plain, windows) = (read(sample, text.as_bytes()), text.replace('\n', "\r\n"));
    let marked = format!("\u{feff}{windows}");
    for (way, bytes) in [
        ("BOM", format!("\u{feff}{text}").into_bytes()),
        ("CRLF", windows.clone().into_bytes()),
        ("CR", text.replace('\n', "\r").into_bytes()),
        ("BOM and CRLF", marked.clone().into_bytes()),
        ("UTF-16LE", utf16(&marked, u16::to_le_bytes)),
        ("UTF-16BE", utf16(&marked, u16::to_be_bytes)),
    ] {
        assert_eq!(read(sample, &bytes), plain, "{name}, {way}");
    }
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let error = read(sample, &utf16(&windows, to_bytes)).unwrap_err();
        assert!(error.contains("UTF-16 with a byte order mark"), "{name}: {error}");
    }
}

/// Returns what went wrong.
fn check_blanks(sample: &Sample, plain: &Value) -> Vec<String> {
    let indent = |line: &str| {
        let depth = line.len() - line.trim_start_matches(' ').len();
        "\t".repeat(depth.div_ceil(2)) + &line[depth..]
    };
    let after_key = |line: &str| match line.split_once(": ").or(line.split_once(" = ")) {
        Some((key, _)) if key.chars().all(|c| c.is_alphanumeric() || c == '_') => line.replacen(' ', "\t", 1),
        _ => line.into(),
    };
    let mut flaws = Vec::new();
    for (way, text, cause) in [
        ("tabs that indent", each_line(&sample.text, indent), Some("tabs")),
        ("tabs after keys", each_line(&sample.text, after_key), None),
        ("trailing spaces", each_line(&sample.text, |line| format!("{line}  ")), None),
        ("trailing tabs", each_line(&sample.text, |line| format!("{line}\t")), Some("tabs")),
        ("no last line end", sample.text.trim_end().into(), None),
    ] {
        match read(sample, text.as_bytes()) {
            Ok((value, warnings)) => {
                let is_broken = value.to_string().contains(r"\\  \n") || value.to_string().contains(r"\\\t\n");
                let is_told = warnings.iter().any(|warning| warning.contains("blanks after"));
                if is_broken && !is_told
                    || trimmed(&value).replace("\n\"", "\"") != trimmed(plain).replace("\n\"", "\"")
                {
                    flaws.push(format!("{}, {way}: {value}\n{plain}", sample.path.display()));
                }
            }
            Err(error) if cause.is_some_and(|cause| error.contains(cause)) => {}
            Err(error) => flaws.push(format!("{way}: {error}")),
        }
    }
    flaws
}

/// One word at a time, since an error about one would hide that another is misread.
fn check_letter_case(sample: &Sample, plain: &Value, keywords: &[&str]) -> Vec<String> {
    let text = &sample.text;
    let mut words: Vec<_> = keywords.iter().flat_map(|word| text.match_indices(word)).collect();
    for (at, key) in KEYWORD_KEYS.split_whitespace().flat_map(|key| text.match_indices(key)) {
        let is_whole = text[..at].chars().next_back().is_none_or(|before| "\n {\"".contains(before));
        // An objective's metric is a name of the user's own.
        let is_whole = is_whole && !text[..at].ends_with("objective: {");
        let Some(rest) = [": ", "\": ", " = "].iter().find_map(|sign| text[at + key.len()..].strip_prefix(sign)) else {
            continue;
        };
        let rest = rest.trim_start_matches(['"', '\'', '[']);
        let word = rest.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c)).next().unwrap();
        // nsys has a `trace` too, whose value is passed on.
        words.extend((is_whole && word != "cuda" && !word.is_empty()).then_some((text.len() - rest.len(), word)));
    }
    let mut flaws = Vec::new();
    for (at, word) in words {
        let capital = word[..1].to_uppercase() + &word[1..].to_lowercase();
        for other in BTreeSet::from([word.to_uppercase(), word.to_lowercase(), capital]) {
            let names_it = |error: &str| error.to_lowercase().contains(&word.to_lowercase());
            match read(sample, [&text[..at], &other, &text[at + word.len()..]].concat().as_bytes()) {
                Ok((value, _)) if value == *plain => {}
                // A bucket's URL or a program is spelt one way, which the message gives.
                Err(error) if (word == "s3://" || word.contains("_perf")) && names_it(&error) => {}
                result => flaws.push(format!("{}, {other}: {:?}", sample.path.display(), result.err())),
            }
        }
    }
    flaws
}

/// Returns how many of them are valid.
fn check(samples: &[Sample], keywords: &[&str]) -> usize {
    let (mut flaws, mut valid) = (Vec::new(), 0);
    for sample in samples {
        check_encodings(sample);
        if let Ok((plain, _)) = read(sample, sample.text.as_bytes()) {
            flaws.extend([check_blanks(sample, &plain), check_letter_case(sample, &plain, keywords)].concat());
            valid += 1;
        }
    }
    assert!(flaws.is_empty(), "{}", flaws.join("\n"));
    valid
}

#[test]
fn each_dialect_and_kind_of_document() {
    let (samples, mut dialects) = (own_samples(), BTreeSet::new());
    for sample in &samples {
        let source = sample.source(sample.text.as_bytes()).unwrap();
        describe(&source).unwrap_or_else(|error| panic!("{error}"));
        let (documents, named) = crate::dialects::parse(&source, None).unwrap();
        dialects.insert(format!("{:?}", named.unwrap_or_else(|| Dialect::recognise(&documents[0]))));
    }
    assert_eq!(dialects.len(), dialect_names().len());
    check(&samples, &KEYWORDS);
}

#[test]
fn the_examples() {
    assert!(check(&samples_in("../../examples".as_ref()), &[]) >= 16);
}

#[test]
#[ignore = "needs TOWLINE_SHARED"]
fn the_tools_own_samples_in_the_corpus() {
    let shared = std::env::var("TOWLINE_SHARED").unwrap();
    assert!(check(&samples_in(&Path::new(&shared).join("corpus")), &[]) >= 100);
}

#[test]
fn slips_of_copying_and_typing_are_named() {
    for (text, cause) in [
        ("```yaml\nrun: a\n```", "Markdown"),
        ("run: |\n  a\n\t\n  b", "tabs"),
        ("schedule: */5 * * * *\nrun: a", "put quotes"),
        ("schedule: * * * * *\nrun: a", "put quotes"),
        ("schedule: @daily\nrun: a", "put quotes"),
        ("run: a\noutputs:\n  - *.pt", "put quotes"),
        ("name:\u{a0}a\nrun: a", "no-break space"),
        ("name: a\nimage:\u{a0}b\nrun: a", "no-break space"),
        ("type: task.\ncommands: [a]", "write `type: task`"),
        ("type: task\ncommands: [a]\nretry: {on_events: [errors]}", "did you mean `error`"),
        ("resources: {network_tier: best.}", "did you mean `best`"),
    ] {
        let error = describe(&Source::decode("job.yaml".into(), text.as_bytes()).unwrap()).unwrap_err().brief();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn env_files() {
    let read = |bytes: &[u8]| env_file::read(&Source::decode(".env".into(), bytes).unwrap()).unwrap();
    let text = "# keys\nexport A=1 # note\nB = 'x' # note\nC\n";
    for bytes in [
        text.replace(' ', "\t").into_bytes(),
        text.replace('\n', " \t\r\n").into_bytes(),
        utf16(&format!("\u{feff}{text}"), u16::to_le_bytes),
    ] {
        assert_eq!(read(&bytes), read(text.as_bytes()));
    }
}

#[test]
fn an_error_about_the_way_of_saving_shows_no_key() {
    let entry = r#"{"cred_id": "a", "provider": "runpod", "secret_ref": "literal://hush-hush"}"#;
    for bytes in
        [entry.replace("literal", "LITERAL").replace("runpod", "x").into_bytes(), utf16(entry, u16::to_le_bytes)]
    {
        let error = Source::decode("r.json".into(), &bytes).and_then(|source| describe(&source)).unwrap_err();
        let letters: String = error.to_string().chars().filter(char::is_ascii_alphabetic).collect();
        assert!(!letters.contains("hush"), "{error}");
    }
}
