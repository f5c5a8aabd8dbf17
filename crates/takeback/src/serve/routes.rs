//! The way of a request: Host, Origin, token, limits, and then its route.

use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, Request, StatusCode};
use takeback_session::Pool;
use tokio_util::task::TaskTracker;

use super::body::Limit;
use super::grants::Grants;
use super::metrics::{self, Metrics, Present};
use super::options::HttpOptions;
use super::reply::{self, Refusal, Response};
use super::{files, origin};

pub(super) struct Site {
    pub options: HttpOptions,
    pub port: u16,
    pub grants: Grants,
    pub pool: Arc<Pool>,
    pub metrics: Arc<Metrics>,
    pub connections: TaskTracker,
    /// The calls and transfers that a stop waits for. Closed once the server is stopping.
    pub work: TaskTracker,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    Mcp,
    Files,
    Health,
    Metrics,
    Other,
}

impl Site {
    pub(super) async fn answer(&self, request: Request<Incoming>) -> Response {
        let route = Route::of(request.uri().path());
        let mut headers = HeaderMap::new();
        let response = match route {
            // Probes come by any name and with no token, and learn nothing else.
            Route::Health => {
                self.check_running().map(|()| reply::text("text/plain", "ok\n".into()))
            }
            _ => self.check_and_answer(route, request, &mut headers).await,
        };
        let mut response = response.unwrap_or_else(Refusal::into_response);
        for (name, value) in [
            ("cache-control", "no-store"),
            ("x-content-type-options", "nosniff"),
            // A page's <img> or <script> sends no Origin, and this is what stops those.
            ("cross-origin-resource-policy", "same-origin"),
        ] {
            headers.insert(name, HeaderValue::from_static(value));
        }
        response.headers_mut().extend(headers);
        self.metrics.request(route.name(), response.status());
        response
    }

    /// `extra` gets the headers that belong on a refusal too.
    async fn check_and_answer(
        &self,
        route: Route,
        request: Request<Incoming>,
        extra: &mut HeaderMap,
    ) -> Result<Response, Refusal> {
        self.check_host(request.headers())?;
        if let Some(origin) = self.check_origin(request.headers())? {
            let is_preflight = request.method() == Method::OPTIONS;
            extra.extend(cross_origin_headers(origin, request.headers()));
            if is_preflight {
                return Ok(reply::text("text/plain", String::new()));
            }
        }
        let name = self.grants.name_of_caller(request.headers())?;
        match route {
            Route::Mcp | Route::Files => self.answer_grant(&name, route, request).await,
            Route::Metrics => Ok(reply::text(metrics::MEDIA_TYPE, self.render_metrics())),
            Route::Health | Route::Other => Err(Refusal::new(
                StatusCode::NOT_FOUND,
                "No such route. There are /mcp, /files/{relpath}, /healthz and /metrics.",
            )),
        }
    }

    async fn answer_grant(
        &self,
        name: &str,
        route: Route,
        request: Request<Incoming>,
    ) -> Result<Response, Refusal> {
        // A client's standing event stream never ends, so a stop must not wait for it.
        let is_work = route == Route::Files || request.method() != Method::GET;
        let work = is_work.then(|| self.work.token());
        self.check_running()?;
        let grant = self.grants.get(name).map_err(|error| {
            tracing::error!("Cannot serve {name}: {error:#}");
            Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
        })?;
        let place =
            grant.admit(self.options.max_connections as usize / self.grants.count().min(2))?;

        let patience = self.options.read_timeout;
        let response = if route == Route::Mcp {
            grant.endpoint.answer(request, patience).await?
        } else {
            let (bytes, hint) = (self.options.max_upload, "--max-upload sets it.");
            files::answer(&grant.dispatcher, request, Limit { bytes, hint, patience }).await?
        };
        // A request lasts as long as its response's body.
        let held = (work, place);
        let hold = move |error| {
            let _held = &held;
            error
        };
        Ok(response.map(|body| body.map_err(hold).boxed_unsync()))
    }

    fn check_running(&self) -> Result<(), Refusal> {
        if self.work.is_closed() {
            let refusal = Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "The server is stopping.");
            return Err(refusal.retry_after(1));
        }
        Ok(())
    }

    fn check_host(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or("");
        if origin::is_allowed_host(host, &self.options.allowed_hosts) {
            return Ok(());
        }
        let message = format!("The host '{host:.200}' is not allowed. --allowed-host adds one.");
        Err(Refusal::new(StatusCode::FORBIDDEN, message))
    }

    fn check_origin(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>, Refusal> {
        let Some(header) = headers.get(header::ORIGIN) else { return Ok(None) };
        let text = header.to_str().unwrap_or_default();
        if origin::is_allowed_origin(text, &self.options.allowed_origins, self.port) {
            return Ok(Some(header.clone()));
        }
        let message =
            format!("The origin '{text:.200}' is not allowed. --allowed-origin adds one.");
        Err(Refusal::new(StatusCode::FORBIDDEN, message))
    }

    fn render_metrics(&self) -> String {
        self.metrics.render(&Present {
            sandboxes: self.pool.usage(),
            grants: self.grants.count(),
            connections: self.connections.len(),
            requests: self.work.len(),
        })
    }
}

impl Route {
    fn of(path: &str) -> Self {
        match path {
            "/mcp" | "/mcp/" => Self::Mcp,
            "/healthz" => Self::Health,
            "/metrics" => Self::Metrics,
            _ if path.starts_with(files::PREFIX) => Self::Files,
            _ => Self::Other,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Mcp => "mcp",
            Self::Files => "files",
            Self::Health => "healthz",
            Self::Metrics => "metrics",
            Self::Other => "other",
        }
    }
}

fn cross_origin_headers(
    origin: HeaderValue,
    request: &HeaderMap,
) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
    let exposed = "mcp-session-id, content-disposition, retry-after, www-authenticate";
    let asked = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    [
        (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
        (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST, PUT, DELETE")),
        (header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(exposed)),
    ]
    .into_iter()
    .chain(asked.map(|asked| (header::ACCESS_CONTROL_ALLOW_HEADERS, asked)))
}
