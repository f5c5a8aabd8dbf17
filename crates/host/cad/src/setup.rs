//! What the toolset needs in the sandbox, and what to do when that is missing.

use takeback_wire::FailedPreload;

use include_dir::{Dir, include_dir};

/// build123d brings OCP in its build without VTK, which needs the fewest system libraries.
pub const PACKAGES: [&str; 2] = ["build123d>=0.12,<0.15", "bd_warehouse>=0.4"];
pub const PRELOAD: &str = "takeback_cad.start";
pub(crate) const PYTHON_PACKAGE: &str = "takeback_cad";

static SOURCES: Dir = include_dir!("$CARGO_MANIFEST_DIR/python/takeback_cad");

/// The path and the source of each of the toolset's Python modules.
pub fn modules() -> impl Iterator<Item = (String, String)> {
    SOURCES.files().filter_map(|file| {
        Some((format!("{PYTHON_PACKAGE}/{}", file.path().display()), file.contents_utf8()?.into()))
    })
}

/// Why the CAD tools cannot work, and the fix, if their preload is among those that failed.
pub(crate) fn import_error(failed_preloads: &[FailedPreload]) -> Option<String> {
    let failure = failed_preloads.iter().find(|failure| failure.module == PRELOAD)?;
    let reason = format!("{}: {}", failure.name, failure.message);
    let fix = match SYSTEM_LIBRARIES.iter().find(|[file, ..]| reason.contains(file)) {
        Some([_, debian, fedora]) => format!(
            "Install the system package {debian} (Debian, Ubuntu) or {fedora} (Fedora, RHEL) where \
             the cells run, then start takeback again. No display or GL driver is needed."
        ),
        None => format!("The CAD tools need {}.", PACKAGES[0]),
    };
    Some(format!("build123d cannot be imported: {reason}. {fix}"))
}

/// What OCP's wheel links to and does not hold: the file, its Debian package and its Fedora one.
const SYSTEM_LIBRARIES: [[&str; 3]; 10] = [
    ["libGL.so", "libgl1", "libglvnd-glx"],
    ["libGLX.so", "libglx0", "libglvnd-glx"],
    ["libGLdispatch.so", "libglvnd0", "libglvnd"],
    ["libX11.so", "libx11-6", "libX11"],
    ["libxcb.so", "libxcb1", "libxcb"],
    ["libXrender.so", "libxrender1", "libXrender"],
    ["libexpat.so", "libexpat1", "expat"],
    ["libz.so", "zlib1g", "zlib"],
    ["libgomp.so", "libgomp1", "libgomp"],
    ["libstdc++.so", "libstdc++6", "libstdc++"],
];

#[cfg(test)]
mod tests {
    use super::*;

    fn failed(module: &str, message: &str) -> FailedPreload {
        FailedPreload { module: module.into(), name: "ImportError".into(), message: message.into() }
    }

    #[test]
    fn a_missing_system_library_is_named_by_its_package() {
        let failure = failed(PRELOAD, "libX11.so.6: cannot open shared object file");
        let message = import_error(&[failure]).unwrap();
        assert!(message.starts_with("build123d cannot be imported: ImportError: libX11.so.6"));
        assert!(message.contains("libx11-6 (Debian, Ubuntu) or libX11 (Fedora, RHEL)"));
    }

    #[test]
    fn other_preloads_are_not_our_trouble() {
        assert_eq!(import_error(&[failed("cv2", "libGL.so.1")]), None);
    }
}
