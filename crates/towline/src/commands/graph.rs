//! Draws a workflow's stages, or a job's steps, as `git log --graph` draws commits.

use towline_api::{Run, Stage};

use crate::output::{self, plain};

pub fn show(run: &Run) {
    if run.stages.is_empty() {
        return;
    }
    let row = |(stage, lines): (&Stage, String)| {
        let end = stage.finished_at.or((stage.state == "running").then(output::now));
        let took = stage.started_at.zip(end).map_or("-".into(), |(start, end)| end.since(start).rounded());
        let detail = stage.message.as_deref().filter(|_| stage.state != "succeeded").unwrap_or_default();
        let detail = console::truncate_str(&plain(detail), 72, "…").into_owned();
        vec![format!("{lines} {}", plain(&stage.name)), output::state(&stage.state), stage.target.clone(), took, detail]
    };
    output::print("");
    let first = if run.kind == "workflow" { "STAGE" } else { "STEP" };
    output::table(
        &[first, "STATE", "TARGET", "RAN", "DETAIL"],
        run.stages.iter().zip(draw(&run.stages)).map(row).collect(),
    );
}

/// One row of lines for each stage. A line goes down from a stage until the last one that needs it.
fn draw(stages: &[Stage]) -> Vec<String> {
    let (mut lanes, mut rows): (Vec<Option<&str>>, Vec<String>) = (Vec::new(), Vec::new());
    for (place, stage) in stages.iter().enumerate() {
        let is_needed =
            |name: &str| stages[place + 1..].iter().any(|later| later.needs.iter().any(|need| need == name));
        let feeds = |lane: Option<&str>| lane.is_some_and(|name| stage.needs.iter().any(|need| need == name));
        let ends = |lane: Option<&str>| feeds(lane) && !lane.is_some_and(is_needed);
        // Below one that has just ended, it would seem to follow from that.
        let is_clear = |at: usize| rows.last().and_then(|row| row.chars().nth(2 * at)).is_none_or(|above| above != '●');
        let free = (0..lanes.len()).find(|at| lanes[*at].is_none() && is_clear(*at));
        let own = lanes.iter().position(|lane| ends(*lane)).or(free).unwrap_or(lanes.len());
        lanes.resize(lanes.len().max(own + 1), None);
        let joined: Vec<usize> = (0..lanes.len()).filter(|at| feeds(lanes[*at])).chain([own]).collect();
        let (left, right) = (joined.iter().copied().min().unwrap_or(own), joined.iter().copied().max().unwrap_or(own));
        let mut row = String::new();
        for (at, lane) in lanes.iter_mut().enumerate() {
            let side = if at == left {
                0
            } else if at == right {
                2
            } else {
                1
            };
            row.push(match lane {
                _ if at == own => '●',
                _ if ends(*lane) => ['╰', '┴', '╯'][side],
                _ if feeds(*lane) => ['├', '┼', '┤'][side],
                Some(_) => '│',
                None if (left..right).contains(&at) => '─',
                None => ' ',
            });
            row.push(if (left..right).contains(&at) { '─' } else { ' ' });
            *lane = lane.filter(|_| !ends(*lane));
        }
        lanes[own] = Some(stage.name.as_str()).filter(|name| is_needed(name));
        rows.push(row.trim_end().into());
    }
    let width = rows.iter().map(|row| row.chars().count()).max().unwrap_or_default();
    rows.into_iter().map(|row| format!("{row:width$}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_diamond_forks_and_joins_and_a_stage_apart_stands_apart() {
        let stage = |(name, needs): (&str, &[&str])| Stage {
            name: name.into(),
            needs: needs.iter().map(|need| (*need).into()).collect(),
            ..Stage::default()
        };
        let stages = [("a", &[][..]), ("b", &["a"]), ("c", &["a"]), ("d", &["b", "c"]), ("e", &[])].map(stage);
        assert_eq!(draw(&stages), ["●  ", "├─●", "● │", "●─╯", "  ●"]);
    }
}
