//! The routes, and the checks before them: Host and Origin, then the token, then the limits.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::{Method, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use axum::{Extension, Json, Router};
use http_body_util::BodyExt;
use serde_json::json;

use super::metrics::Gauges;
use super::refusal::Refusal;
use super::site::{Grant, Site};
use super::{files, folders, origin};

type Shared = State<Arc<Site>>;

pub(super) fn router(site: Arc<Site>) -> Router {
    let not_allowed = |methods: &'static str| {
        move || async move { Refusal::new(StatusCode::METHOD_NOT_ALLOWED, format!("Use {methods}.")) }
    };
    let file = get(files::download).post(files::upload).put(files::upload).delete(files::remove);
    let file = file.fallback(not_allowed("GET, HEAD, POST, PUT or DELETE"));
    let folder = get(folders::download).post(folders::upload).put(folders::upload);
    let folder = folder.fallback(not_allowed("GET, POST or PUT"));
    // A layer covers only the routes above it.
    Router::new()
        .route("/mcp", any(mcp))
        .route("/mcp/", any(mcp))
        .route("/files/", file.clone())
        .route("/files/{*relpath}", file)
        .route("/directories/", folder.clone())
        .route("/directories/{*relpath}", folder)
        .route_layer(from_fn_with_state(site.clone(), admit))
        .route("/metrics", get(metrics))
        // It needs no token: a 401 on /.well-known would tell a client that there is OAuth here.
        .fallback(not_found)
        .layer(from_fn_with_state(site.clone(), check_origin))
        // Probes come by any name and with no token, and learn nothing else.
        .route("/healthz", any(health))
        .route("/status", get(status))
        .route("/status/", get(status))
        .layer(from_fn_with_state(site.clone(), finish))
        .with_state(site)
}

async fn mcp(
    State(site): Shared,
    Extension(grant): Extension<Arc<Grant>>,
    request: Request,
) -> Result<Response, Refusal> {
    grant.endpoint.answer(request, site.options.read_timeout).await
}

async fn metrics(State(site): Shared, headers: HeaderMap) -> Result<Response, Refusal> {
    site.name_of_caller(&headers)?;
    site.metrics.render(&Gauges {
        sandboxes: site.pool.usage(),
        grants: site.grant_count(),
        connections: site.connections.len(),
        requests: site.work.len(),
    })
}

async fn health(State(site): Shared) -> Result<&'static str, Refusal> {
    site.check_running().map(|()| "ok\n")
}

/// `/healthz`, as ipybox's client asks for it.
async fn status(State(site): Shared) -> Result<impl IntoResponse, Refusal> {
    site.check_running().map(|()| Json(json!({"status": "ok"})))
}

async fn not_found() -> Refusal {
    let routes = "/mcp, /files/{relpath}, /directories/{relpath}, /healthz and /metrics";
    Refusal::new(StatusCode::NOT_FOUND, format!("No such route. There are {routes}."))
}

/// Hands the route its caller's grant, and counts the request until its response has been sent.
async fn admit(State(site): Shared, mut request: Request, next: Next) -> Result<Response, Refusal> {
    let name = site.name_of_caller(request.headers())?;
    // A client's standing event stream never ends, so a stop must not wait for it.
    let is_stream = route_name(&request) == "mcp" && request.method() == Method::GET;
    let work = (!is_stream).then(|| site.work.token());
    site.check_running()?;
    let grant = site.grant(&name).map_err(Refusal::internal)?;
    let share = site.options.max_connections as usize / site.grant_count().clamp(1, 2);
    let tokens = (work, grant.admit(share)?);

    request.extensions_mut().insert(grant);
    let hold = move |error: axum::Error| {
        let _held = &tokens;
        error
    };
    Ok(next.run(request).await.map(|body| Body::new(body.map_err(hold))))
}

/// Refuses a foreign Host or Origin. A CORS layer would only withhold the response, after the
/// call had run.
async fn check_origin(State(site): Shared, request: Request, next: Next) -> Response {
    let refuse = |kind: &str, text: &str| {
        let message =
            format!("The {kind} '{text:.200}' is not allowed. --allowed-{kind} adds one.");
        Refusal::new(StatusCode::FORBIDDEN, message).into_response()
    };
    let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
    let host = host.unwrap_or_default();
    if !origin::is_allowed_host(host, &site.options.allowed_hosts) {
        return refuse("host", host);
    }
    let Some(page) = request.headers().get(header::ORIGIN).cloned() else {
        return next.run(request).await;
    };
    let text = page.to_str().unwrap_or_default();
    if !origin::is_allowed_origin(text, &site.options.allowed_origins, site.port) {
        return refuse("origin", text);
    }
    let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let is_preflight = request.method() == Method::OPTIONS;
    let mut response = if is_preflight { Response::default() } else { next.run(request).await };
    response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, page);
    response.headers_mut().extend(asked.map(|asked| (header::ACCESS_CONTROL_ALLOW_HEADERS, asked)));
    let exposed =
        "mcp-session-id, content-disposition, retry-after, www-authenticate, takeback-left-out";
    let methods = (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, PUT, DELETE");
    ([methods, (header::ACCESS_CONTROL_EXPOSE_HEADERS, exposed)], response).into_response()
}

/// Counts every response, and gives it the headers that keep browsers from using it.
async fn finish(State(site): Shared, request: Request, next: Next) -> Response {
    let route = route_name(&request);
    let mut response = next.run(request).await;
    site.metrics.request(route, response.status());
    for (name, value) in [
        ("cache-control", "no-store"),
        ("x-content-type-options", "nosniff"),
        // A page's <img> or <script> sends no Origin, and this is what stops those.
        ("cross-origin-resource-policy", "same-origin"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn route_name(request: &Request) -> &'static str {
    let first = request.uri().path().split('/').nth(1);
    let names = ["mcp", "files", "directories", "healthz", "status", "metrics"];
    names.into_iter().find(|name| first == Some(name)).unwrap_or("other")
}
