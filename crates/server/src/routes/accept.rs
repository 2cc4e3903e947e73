//! All that can be checked of a job without the queue.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use towline_api::{StageCode, Submit};
use towline_core::{
    Job, RunId, Submission,
    job::{
        DEFAULT_PROJECT, Kind, LOCAL_TARGET, Priority, Resources, StartIn,
        service::NOTEBOOK_TOKEN,
        submission::{Code, Environment, GitState},
        wandb,
        workflow::{Input, run_name},
    },
    target::Settings,
    team::{Budget, Role},
    value::words::{count, quoted},
};
use towline_formats::Source;

use super::{find, find_or_imply_target};
use crate::{
    App,
    auth::{self, Caller},
    budgets,
    error::{Error, Result},
    fleet, new_id,
};

const MOST_IGNORED: usize = 200;

pub struct Accepted {
    pub submission: Arc<Submission>,
    pub git: Option<GitState>,
    pub after: Vec<RunId>,
    pub notices: Vec<String>,
    /// None for a workflow.
    pub targets: Vec<Settings>,
    /// A workflow's, by name, each after those that it needs.
    pub stages: Vec<(String, Accepted)>,
    /// A job with a schedule, as it was sent. The rest is then of one of its runs.
    pub scheduled: Option<Box<Job>>,
}

/// Who hands the job in.
#[derive(Clone, Copy)]
struct Sender<'a> {
    caller: &'a Caller,
    environment: &'a BTreeMap<String, String>,
    /// The job is a stage, and one of its workflow's stages asks for GPUs.
    knows_gpus: bool,
}

pub fn in_stage(name: &str) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Invalid(why) | Error::NotFound(why) => Error::Invalid(format!("in the stage `{name}`, {why}")),
        other => other,
    }
}

pub async fn accept(app: &App, request: &Submit, caller: &Caller) -> Result<Accepted> {
    let invalid = |error: towline_formats::Invalid| Error::Invalid(error.brief());
    let source = Source::decode_any_size("job".into(), request.job.get().as_bytes()).map_err(invalid)?;
    let mut job = towline_formats::read_jobs(&source, Some("towline".parse()?)).map_err(invalid)?.remove(0);
    job.project = job.project.or(Some(caller.default_project().into()).filter(|own: &String| own != DEFAULT_PROJECT));
    caller.note(format!("{}/{}", job.project(), job.name()));
    caller.must_be(Role::Member, job.project())?;
    let id = request.id.as_ref().map_or_else(|| Ok(new_id()), |id| id.parse())?;
    let scheduled = job.schedule.is_some().then(|| Box::new(job.clone()));
    job.schedule = None;
    // `apply` must find the same members again.
    let mut random = fastrand::Rng::with_seed(if request.apply { 0 } else { id.as_number() });
    job.draw_samples(&mut || random.u64(..));
    let sender = Sender { caller, environment: &request.environment, knows_gpus: false };
    let code = StageCode {
        git: request.git.clone(),
        snapshot: request.snapshot.clone(),
        ignored: request.ignored.clone(),
        inputs: request.inputs.clone(),
    };
    if job.kind != Kind::Workflow {
        return Ok(Accepted { scheduled, ..accept_job(app, id, job, code, Vec::new(), sender).await? });
    }
    let mut stages: Vec<(String, Accepted)> = Vec::new();
    let mut notices = Vec::new();
    for (name, stage) in job.stages_in_order() {
        let needed = stages.iter().filter(|(name, _)| stage.needs.contains(name));
        let inputs = needed.map(|(name, other)| Input { stage: name.clone(), run: other.submission.id }).collect();
        let mut own = Job {
            name: Some(run_name(&job.name(), name)),
            project: job.project.clone(),
            after: [&job.after[..], &stage.after].concat(),
            needs: Vec::new(),
            ..stage.clone()
        };
        let limits = [own.limits.max_cost, job.limits.max_cost];
        own.limits.max_cost = limits.into_iter().flatten().min_by(|one, other| one.0.total_cmp(&other.0));
        let code = request.stages.get(name).unwrap_or(&code).clone();
        let mut environment = request.environment.clone();
        let is_others = |name: &String| job.stages.values().any(|other| other.caller_secrets.contains(name));
        environment.retain(|name, _| own.takes_from_caller(name) || !is_others(name));
        let knows_gpus = job.stages.values().any(|stage| stage.resources.cards() > 0);
        let sender = Sender { caller, environment: &environment, knows_gpus };
        let mut accepted = accept_job(app, new_id(), own, code, inputs, sender).await.map_err(in_stage(name))?;
        Arc::make_mut(&mut accepted.submission).code.is_needed =
            job.stages.values().any(|other| other.needs.contains(name));
        notices.extend(accepted.notices.iter().map(|notice| format!("stage {name}: {notice}")));
        stages.push((name.clone(), accepted));
    }
    if !caller.may_use_high() {
        job.priority = job.priority.max(Priority::Medium);
    }
    let submission = Submission { id, job, environment: Environment::default(), code: Code::default(), rental: None };
    let git = stages.iter().find_map(|(_, stage)| stage.git.clone());
    Ok(Accepted {
        submission: Arc::new(submission),
        git,
        after: Vec::new(),
        notices,
        targets: Vec::new(),
        stages,
        scheduled,
    })
}

async fn accept_job(
    app: &App,
    id: RunId,
    mut job: Job,
    code: StageCode,
    inputs: Vec<Input>,
    Sender { caller, environment, knows_gpus }: Sender<'_>,
) -> Result<Accepted> {
    job.declare_caller_secrets();
    let targets = find_targets(app, caller, &mut job)?;
    job.take_defaults_of(&targets[0]);
    let cut_grace = (!caller.is_admin).then(|| job.limit_grace(&targets)).flatten();
    let is_lowered = job.priority == Priority::High && !caller.may_use_high();
    if is_lowered {
        job.priority = Priority::Medium;
    }
    if std::mem::take(&mut job.resources.all_gpus) && job.resources.cards() == 0 {
        job.resources.gpus = gpus_of_each_node(app, &targets).await?.into();
    }
    if job.resources.cards() > 0 && targets.iter().any(Settings::is_local) {
        look_for_local_gpus(app, job.resources.clone()).await?;
    }
    let mut notices = settle(app, &mut job, &targets).await?;
    notices.extend(cut_grace.into_iter().chain(job.unused_settings(&targets)));
    notices.extend(is_lowered.then(|| format!("it runs as `medium`, since {}", lacks_high(caller))));
    if let Some(target) = targets.iter().find(|target| target.has_pods() && job.use_entrypoint && !inputs.is_empty()) {
        notices.push(format!("on `{}`, `use_entrypoint` runs the image as it is, so it gets no inputs", target.name));
    }
    let inherits =
        caller.is_here && job.git.is_none() && job.start_in != StartIn::Image && targets.iter().any(Settings::is_local);
    let in_place = inherits && job.start_in == StartIn::Workdir && job.carried_files().next().is_none();
    if job.in_place == Some(true) && !in_place {
        return Err(Error::Invalid(
            "`in_place` needs a workdir on the server's own machine, and `local` among the targets; take it out".into(),
        ));
    }
    let workdir = job.workdir.as_deref().unwrap_or_default();
    if in_place && !(Path::new(workdir).is_absolute() && Path::new(workdir).is_dir()) {
        let cure = "give the whole path of one, or write `start_in: empty`";
        return Err(Error::Invalid(format!("the workdir {} is not a folder; {cure}", quoted(workdir))));
    }
    let mut environment = environment.clone();
    if let Some((name, _)) = job.env.iter().find(|(name, value)| value.is_none() && !environment.contains_key(*name)) {
        return Err(Error::Invalid(format!(
            "`env` takes `{name}` from the caller, where it is not set; export it, or give it a value"
        )));
    }
    environment.retain(|name, _| inherits || job.takes_from_caller(name) || app.url.is_none() && job.reads_key(name));
    if job.kind == Kind::Notebook && !job.env.contains_key(NOTEBOOK_TOKEN) {
        environment.insert(NOTEBOOK_TOKEN.into(), auth::random_word()?);
    }
    if job.resources.nodes > 1 {
        environment.insert(towline_core::job::launch::PEER_SECRET.into(), auth::random_word()?);
    }
    if job.kind == Kind::Notebook && app.url.is_none() && job.written_token().is_some_and(|token| token.is_empty()) {
        notices
            .push("its command switches Jupyter's token off, so anyone who reaches its endpoint can run code".into());
    }
    let git = code.git.map(|git| GitState {
        commit: git.commit.chars().filter(char::is_ascii_hexdigit).take(64).collect(),
        // In place, it runs whatever the workdir holds by then.
        dirty: git.dirty || in_place && !job.freezes_code(),
    });
    let frozen_at = (in_place && job.freezes_code()).then(crate::now);
    let is_pinned = job.git.is_some() || frozen_at.is_some();
    let commit = git.as_ref().filter(|git| is_pinned && !git.commit.is_empty()).map(|git| git.commit.clone());
    let StageCode { snapshot, ignored, inputs: trees, .. } = code;
    let ignored = ignored.into_iter().filter(|path| (1..1000).contains(&path.len())).take(MOST_IGNORED).collect();
    let inherits = inherits && !in_place;
    let secrets_of = caller.person().map(Into::into);
    let tenant = crate::tenants::of(app, caller, &targets)?;
    let code = Code {
        in_place,
        snapshot,
        commit,
        inherits,
        inputs,
        secrets_of,
        tenant,
        frozen_at,
        ignored,
        ..Code::default()
    };
    let mut submission = Submission { id, job, environment: Environment(environment), code, rental: None };
    notices.extend(declare_wandb_key(app, &mut submission, &targets[0]).await?);
    let mut after = Box::pin(crate::inputs::pin(app, caller, &mut submission, &trees, &targets[0])).await?;
    for reference in &submission.job.after {
        let run = find(app, caller, reference, Some(submission.job.project())).await?;
        crate::schedules::refuse_as_source(&run)?;
        notices.extend(super::named::whose(&run, caller, reference));
        after.push(run.id);
    }
    after.sort_unstable();
    after.dedup();
    app.controller.knows_nodes().await?;
    if !knows_gpus {
        notices.extend(unasked_gpus(app, &submission).await?);
    }
    if targets.iter().any(Settings::is_cloud) {
        let budgets = budgets::standings(&app.store, &app.team).await?.0;
        let own = budgets.iter().find(|budget| budget.project == submission.job.project());
        notices.extend(own.and_then(Budget::warning));
    }
    Ok(Accepted { submission: Arc::new(submission), git, after, notices, targets, stages: Vec::new(), scheduled: None })
}

/// A driver may have come, or a card been cut into slices, since this machine's GPUs were last looked at.
async fn look_for_local_gpus(app: &App, wanted: Resources) -> Result<()> {
    let has_enough = app.controller.look(move |state| {
        let own = state.node(LOCAL_TARGET);
        own.is_some_and(|node| {
            node.gpus.iter().filter(|gpu| node.has_as(gpu, &wanted.gpu_type)).count() >= wanted.cards() as usize
        })
    });
    if has_enough.await? { Ok(()) } else { crate::gpus::look_at_local(app).await }
}

async fn gpus_of_each_node(app: &App, targets: &[Settings]) -> Result<u32> {
    if targets.iter().any(|target| target.is_cloud() || target.is_cluster()) {
        return Ok(0);
    }
    let names: Vec<String> = targets.iter().map(|target| target.name.clone()).collect();
    app.controller.knows_nodes().await?;
    let fewest = app.controller.look(move |state| {
        state.nodes().filter(|node| names.iter().any(|name| node.serves(name))).map(|node| node.gpus.len() as u32).min()
    });
    Ok(fewest.await?.unwrap_or(0))
}

pub fn lacks_high(caller: &Caller) -> String {
    let cure = caller
        .account()
        .map(|name| format!("; an admin allows that with `towline users update {name} --high-priority`"));
    format!("`{}` may not use the priority `high`{}", caller.name, cure.unwrap_or_default())
}

/// A target's projects bind admins too, and its other limits only the others.
pub fn check_rights(caller: &Caller, job: &Job, target: &Settings) -> Result<()> {
    if !target.is_open_to(job.project()) {
        let closed = format!("`{}` is not open to the project {}", target.name, quoted(job.project()));
        return Err(Error::Forbidden(format!("{closed}; an admin can add that to its `projects`")));
    }
    if let Some(class) = job.own_priority_class(target).filter(|_| !caller.may_use_high()) {
        return Err(Error::Forbidden(format!(
            "the priority class {} could pass others, and {}",
            quoted(class),
            lacks_high(caller)
        )));
    }
    job.overreach(target).filter(|_| !caller.is_admin).map_or(Ok(()), |why| Err(Error::Forbidden(why)))
}

/// Also has the job call them by their names.
fn find_targets(app: &App, caller: &Caller, job: &mut Job) -> Result<Vec<Settings>> {
    let named =
        Some(std::mem::take(&mut job.target)).filter(|named| !named.is_empty()).unwrap_or(vec![LOCAL_TARGET.into()]);
    let mut targets = Vec::new();
    for reference in named {
        let target = find_or_imply_target(app, caller, &reference).map_err(Error::into_invalid)?;
        check_rights(caller, job, &target)?;
        if !job.target.contains(&target.name) {
            job.target.push(target.name.clone());
            targets.push(target);
        }
    }
    job.limit_duration(&targets)?;
    targets.iter().try_for_each(|target| job.check_on(target))?;
    Ok(targets)
}

/// A tracked job gets the stored key without naming it. Without one it may still have a login on its node.
async fn declare_wandb_key(app: &App, submission: &mut Submission, target: &Settings) -> Result<Option<String>> {
    let job = &mut submission.job;
    if !job.wandb.is_on() || job.env.contains_key(wandb::KEY) || job.secrets.iter().any(|name| name == wandb::KEY) {
        return Ok(None);
    }
    job.secrets.push(wandb::KEY.into());
    if app.store.known_secrets(submission, target).await?.contains_key(wandb::KEY)
        || submission.job.finds_secret_on(wandb::KEY, target)
    {
        return Ok(None);
    }
    submission.job.secrets.pop();
    let cure = format!("export {0}, or run `towline secrets set --target {1} {0}`", wandb::KEY, target.name);
    Ok(Some(format!("it is tracked with Weights & Biases, but has no key; {cure}")))
}

/// Has each cluster check the job and choose its nodes. Only the first target may change what the job asks for.
async fn settle(app: &App, job: &mut Job, targets: &[Settings]) -> Result<Vec<String>> {
    let mut notices = Vec::new();
    for (place, target) in targets.iter().enumerate() {
        let (Some(cluster), asked) = (fleet::cluster(app, target).await, job.resources.clone()) else { continue };
        let said = cluster.settle(job).await?;
        if place == 0 {
            notices = said;
        } else if std::mem::replace(&mut job.resources, asked).nodes != job.resources.nodes {
            let nodes = format!("the nodes named for `{}`", target.name);
            return Err(Error::Invalid(format!("{nodes} are not as many as `resources.nodes`; make them agree")));
        }
    }
    job.problems().into_iter().next().map_or(Ok(notices), |problem| Err(Error::Invalid(problem.message)))
}

/// Why one of its clusters would not take it.
pub async fn refusal(app: &App, submission: &Arc<Submission>) -> Option<String> {
    for target in submission.targets().filter_map(|name| app.fleet.settings(name)) {
        if let Some(cluster) = fleet::cluster(app, &target).await
            && let Some(why) = cluster.refusal(submission).await
        {
            return Some(why);
        }
    }
    None
}

/// Why the run would fail on any of its targets, told now and not after its wait in the queue.
pub async fn missing_secret(app: &App, submission: &Submission) -> Result<Option<String>> {
    let mut first = None;
    for target in submission.targets().filter_map(|name| app.fleet.find_or_imply(name).ok()) {
        match app.store.secrets_for(submission, &target).await {
            Ok(_) => return Ok(None),
            Err(towline_store::Error::Refused(why)) => first = first.or(Some(why)),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(first)
}

async fn unasked_gpus(app: &App, submission: &Submission) -> Result<Option<String>> {
    if submission.job.resources.cards() > 0 || submission.job.kind == Kind::Compute {
        return Ok(None);
    }
    let target = submission.targets().next().unwrap_or(LOCAL_TARGET).to_owned();
    let look = app.controller.look(move |state| {
        let gpus: usize = state.nodes().filter(|node| node.serves(&target)).map(|node| node.gpus.len()).sum();
        let cure = format!("`{target}` has {}, so add `--gpus 1` if it needs one", count(gpus, "GPU"));
        (gpus > 0).then(|| format!("this job asks for no GPU and will see none; {cure}"))
    });
    look.await
}
