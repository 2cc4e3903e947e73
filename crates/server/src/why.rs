//! Gathers what is needed to say why a run waits or why it failed.

use towline_api::Why;
use towline_core::{
    Run, State,
    diagnosis::{Cause, Explanation, diagnose},
    run::{Part, Serving},
    team::User,
};
use towline_protocol::spool::Reader;

use crate::{
    App,
    auth::Caller,
    error::{Error, Result, blocking},
    now,
};

/// How much of the end of the output is searched for a cause.
const SEARCHED: usize = 128 << 10;

pub async fn explain(app: &App, caller: &Caller, mut run: Run) -> Result<Why> {
    let id = run.id;
    let mut explanation = loop {
        if run.outcome.is_some() {
            break explain_finished(app, &run).await?;
        }
        app.controller.knows_nodes().await?;
        let look = app.controller.look(move |board| board.explain(id, now()).zip(board.run(id).cloned()));
        if let Some((explanation, current)) = look.await? {
            run = current;
            break explanation;
        }
        run = app.store.run(id).await?.ok_or_else(|| Error::NotFound(format!("run {id} was removed")))?;
    };
    let has_trouble = |serving: &&Serving| serving.failures > 0 && !serving.is_settled() || serving.rejected.is_some();
    if let Some((replica, _)) =
        run.serving.as_deref().filter(has_trouble).and_then(|serving| serving.last_failure.as_ref())
        && let Some(replica) = app
            .store
            .run(*replica)
            .await?
            .filter(|replica| replica.outcome.is_some() && run.state() != State::Cancelled)
    {
        let own = explain_one(app, &replica).await?;
        explanation.details.push(format!("{} was the last to fail. {}", replica.label(), own.summary));
        (explanation.cause, explanation.evidence, explanation.next) = (
            own.cause,
            own.evidence,
            own.next.map(|next| next.replace(&format!("retry {}", replica.id), &format!("retry {id}"))),
        );
    }
    if explanation.cause == Cause::OutOfContact {
        explanation
            .details
            .extend(app.fleet.troubles.borrow().get(run.target()).map(|why| format!("{}: {why}", run.target())));
    }
    hide_others(app, caller, &mut explanation).await?;
    Ok(Why {
        id: id.to_string(),
        state: run.state().to_string(),
        name: run.name,
        cause: explanation.cause.to_string(),
        summary: explanation.summary,
        details: explanation.details,
        evidence: explanation.evidence,
        next: explanation.next,
        position: explanation.position,
        blockers: explanation.blockers.iter().map(ToString::to_string).collect(),
    })
}

/// Runs of projects that the caller cannot see go unnamed.
async fn hide_others(app: &App, caller: &Caller, explanation: &mut Explanation) -> Result<()> {
    let (user, blockers) = (User::clone(caller), explanation.blockers.clone());
    let hidden = app.controller.look(move |board| {
        let runs = blockers.iter().filter_map(|id| board.run(*id)).chain(board.holders().map(|(run, _)| run));
        runs.filter(|run| !user.sees(&run.project)).map(|run| (run.id, run.label())).collect::<Vec<_>>()
    });
    for (id, label) in hidden.await? {
        explanation.blockers.retain(|other| *other != id);
        for text in explanation.details.iter_mut().chain([&mut explanation.summary]) {
            *text = text.replace(&label, "a run of another project");
        }
    }
    Ok(())
}

/// A failed sweep or workflow is explained by its first failed member.
async fn explain_finished(app: &App, run: &Run) -> Result<Explanation> {
    let first = run
        .members
        .as_ref()
        .and_then(|members| members.first_failure.as_ref())
        .filter(|_| run.state() == State::Failed);
    let member = match first {
        Some((id, _)) => app.store.run(*id).await?.filter(|member| member.outcome.is_some()),
        None => None,
    };
    let (Some(member), Some(outcome)) = (member, &run.outcome) else { return explain_one(app, run).await };
    let mut explanation = Box::pin(explain_finished(app, &member)).await?;
    let (first, again) = match &member.stage {
        Some(stage) => (format!("The stage {} ({}) failed", stage.name, member.id), "goes on from there"),
        None => (
            format!("{}. The first was {}", outcome.message, member.label_with_params()),
            "runs the failed members again",
        ),
    };
    explanation.summary = format!("{first}. {}", explanation.summary);
    explanation.details.push(format!("`towline retry {}` {again}", run.id));
    Ok(explanation)
}

async fn explain_one(app: &App, run: &Run) -> Result<Explanation> {
    let job = app.store.job(run.submission()).await?.unwrap_or_default();
    let culprit = run
        .attempts
        .last()
        .filter(|attempt| attempt.outcome == run.outcome)
        .and_then(|attempt| Some(Part { run: run.id, attempt: attempt.number, rank: attempt.culprit()?.0 }));
    let logs = app.store.files.clone();
    let output = blocking(move || {
        let spool = culprit.map(|part| logs.read_log(part)).transpose()?.flatten();
        Ok(spool.map(|spool| Reader(&spool).last_output(SEARCHED)).transpose()?.unwrap_or_default())
    });
    let mut explanation = diagnose(run, run.outcome.as_ref().expect("it has finished"), &job, &output.await?);
    if let Some((part, rank)) = run.parts().find(|(part, _)| {
        Some(*part) == culprit && run.outcome.as_ref().is_some_and(|outcome| outcome.message.starts_with("node "))
    }) {
        let (number, node) = (part.rank, rank.host.as_ref().unwrap_or(&rank.claim.node));
        explanation.details.push(format!(
            "node {number} ({node}) was the first to fail; `towline logs --node {number} {}` shows its output",
            run.id
        ));
    }
    explanation.details.extend(crate::view::warnings(run));
    Ok(explanation)
}
