//! The CAD tools' flags, arguments and replies. The `takeback-cad` crate does the work.

mod call;
mod choice;
mod execute;
mod files;
mod help;
mod library;
mod location;
mod measure;
mod render;
mod snapshots;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use clap::Args;
use clap::builder::FalseyValueParser;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use takeback_cad::{Model, SceneCache, hints, setup};

use self::call::CadCall;
use super::Effect::{self, Adds, Changes, Reads, RunsCode};
use super::{Document, Reply, Seconds, Tool, Toolbox};

#[derive(Args, Clone)]
#[command(next_help_heading = "CAD")]
pub(crate) struct CadOptions {
    /// A folder of parts for search_library and load_part. It turns the toolset on, which the
    /// default, $BUILD123D_PART_LIBRARY, does not.
    #[arg(long, value_name = "DIR", value_parser = |text: &str| anyhow::Ok(PathBuf::from(text)))]
    library: Option<PathBuf>,
    /// The default timeout of the CAD tools.
    #[arg(long, value_name = "SECONDS", env = "BUILD123D_EXEC_TIMEOUT", default_value = "60", value_parser = seconds)]
    exec_timeout: Seconds,
    /// Turn off the check of imports, calls and attributes before `execute` runs a cell.
    #[arg(long, env = "BUILD123D_ALLOW_ALL_IMPORTS", value_parser = FalseyValueParser::new())]
    allow_all_imports: bool,
}

impl CadOptions {
    pub(crate) fn name_a_library(&self) -> bool {
        self.library.is_some()
    }
}

pub(crate) fn add_to(toolbox: &mut Toolbox, options: &CadOptions) -> anyhow::Result<()> {
    let cad = Cad::new(options)?;
    let tools = [
        cad.tool(
            "execute",
            RunsCode,
            "Run build123d code (mm). Variables persist. show(shape, name) registers a part. A cell \
             that fails, hangs or crashes is taken back whole. New here? Call workflow_hints.",
            execute::execute,
        )
        .with_wait(),
        cad.tool("execute_file", RunsCode, "Run a Python file as execute would.", execute::execute_file).with_wait(),
        cad.tool("validate_code", Reads, "Check code for execute without running it.", execute::validate_code),
        cad.tool("script", Changes, "The cells that led to this state, as one program that rebuilds it.", files::script),
        cad.tool("measure", Reads, "Measure a shape exactly. Prefer this to judging from a picture.", measure::measure),
        cad.tool("list_objects", Reads, "List the registered shapes.", measure::list_objects),
        cad.tool("validate", Reads, "Say whether a shape is a valid, closed, manifold solid. Use before export.", measure::validate),
        cad.tool("cross_sections", Reads, "The area of a shape's section at even steps along an axis.", measure::cross_sections),
        cad.tool("find_holes", Reads, "List a shape's round holes: place, diameter, depth and counterbore.", measure::find_holes),
        cad.tool("interference", Reads, "The volume that two objects share, and where.", measure::interference),
        cad.tool("shape_compare", Reads, "Compare two objects' volume, topology, size and position.", measure::shape_compare),
        cad.tool("compare", Reads, "Compare two objects' shapes, how they fit, or two snapshots.", measure::compare),
        cad.tool(
            "render_view",
            Adds,
            "Draw the model with its dimensions. Views along an axis have rulers. For a section, try \
             direction=front with clip_plane=y; where parts overlap, the cut is red.",
            render::render_view,
        ),
        cad.tool("export", Changes, "Write shapes to STEP, STL or 3MF files.", files::export),
        cad.tool("import_cad_file", Changes, "Read a STEP, STL or 3MF file as a registered object.", files::import_cad_file),
        cad.tool("search_library", Reads, "Find ready-made parts, with their parameters.", library::search_library),
        cad.tool("load_part", RunsCode, "Build a library part and register it under its name.", library::load_part),
        cad.tool("save_snapshot", Adds, "Keep all variables and geometry under a name. Takes milliseconds.", snapshots::save_snapshot),
        cad.tool("restore_snapshot", Changes, "Go back to a named snapshot. Works any number of times.", snapshots::restore_snapshot),
        cad.tool("diff_snapshot", Reads, "List the objects and variables that differ between two states.", snapshots::diff_snapshot),
        cad.tool(
            "session_state",
            Reads,
            "List shapes, variables, snapshots, sessions, memory in use and how far undo reaches.",
            snapshots::session_state,
        ),
        cad.tool("reset", Changes, "Clear all variables and shapes. Files, packages and named snapshots stay.", snapshots::reset),
        cad.tool("health_check", Reads, "Try rendering and exporting, and say what fails.", help::health_check),
        cad.tool("repair_hints", Reads, "Advice on an error from build123d.", help::repair_hints).without_session(),
        cad.tool("workflow_hints", Reads, "A short guide to the CAD tools.", help::workflow_hints).without_session(),
        cad.tool("version", Reads, "takeback's version.", help::version).without_session(),
    ];
    tools.into_iter().for_each(|tool| toolbox.add(tool));
    toolbox.packages.extend(setup::PACKAGES.map(String::from));
    toolbox.modules.extend(setup::modules());
    toolbox.preload.push(setup::PRELOAD.to_owned());
    toolbox.documents.push(Document {
        uri: "build123d://quickref",
        name: "build123d quick reference",
        markdown: hints::QUICK_REFERENCE,
    });
    Ok(())
}

struct Cad {
    options: CadOptions,
    scenes: Arc<SceneCache>,
}

impl Cad {
    fn new(options: &CadOptions) -> anyhow::Result<Self> {
        let open = |folder: PathBuf| {
            let cannot = || format!("cannot use '{}' as --library", folder.display());
            let resolved = crate::host_files::expand(&folder)
                .and_then(|folder| folder.canonicalize())
                .with_context(cannot)?;
            ensure!(resolved.is_dir(), "{}: it is not a folder", cannot());
            Ok(resolved)
        };
        let library = (options.library.clone())
            .or_else(|| std::env::var_os("BUILD123D_PART_LIBRARY").map(PathBuf::from))
            .filter(|folder| !folder.as_os_str().is_empty());
        let library = library.map(open).transpose()?;
        Ok(Self { options: CadOptions { library, ..options.clone() }, scenes: Arc::default() })
    }

    fn tool<Arguments, Handling>(
        &self,
        name: &'static str,
        effect: Effect,
        description: &'static str,
        handler: fn(CadCall, Arguments) -> Handling,
    ) -> Tool
    where
        Arguments: DeserializeOwned + JsonSchema + 'static,
        Handling: Future<Output = anyhow::Result<Reply>> + Send + 'static,
    {
        let CadOptions { library, exec_timeout, allow_all_imports } = self.options.clone();
        let scenes = self.scenes.clone();
        Tool::timed(name, effect, description, exec_timeout, move |call, timeout, arguments| {
            let model =
                Model { session: call.session.clone(), timeout: timeout.0, allow_all_imports };
            let cad = CadCall { call, model, library: library.clone(), scenes: scenes.clone() };
            handler(cad, arguments)
        })
        .with_check(location::check_paths)
    }
}

fn seconds(text: &str) -> Result<Seconds, String> {
    let number: f64 = text.trim().parse().unwrap_or(f64::NAN);
    serde_json::from_value(number.into()).map_err(|error| error.to_string())
}
