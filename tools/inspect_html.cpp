#include <nlohmann/json.hpp>

#include "tools/html.h"
#include "tools/inspect_report.h"

namespace lfm::cli {
namespace {

constexpr std::string_view kBody = R"html(<style>
#figures { display: flex; flex-wrap: wrap; gap: .6rem 2.6rem; margin-top: 1rem; }
#figures b { display: block; font-size: 1.45rem; font-weight: 600; }
#map { display: flex; flex-wrap: wrap; gap: 4px 2px; }
#map button { flex: 1 0 20px; max-width: 40px; padding: 0; border: 0; background: none; cursor: pointer;
              color: var(--dim); font-size: 10px; }
#map i { display: block; height: 22px; margin-bottom: 2px; border-radius: 2px; }
#map [aria-pressed=true] { outline: 2px solid var(--ink); border-radius: 2px; }
.legend span { margin-right: 1.1rem; font-size: .85rem; white-space: nowrap; display: inline-block; }
.legend i { display: inline-block; width: .75em; height: .75em; margin-right: .35em; border-radius: 2px; }
.bar { height: .6rem; background: var(--accent); border-radius: 2px; }
h2 label { float: right; font-size: .9rem; font-weight: 400; cursor: pointer; }
</style>
<h1 id="name"></h1>
<p id="summary" class="dim"></p>
<div id="figures"></div>
<h2>Layers <small>mixer above, feed-forward below; click one</small></h2>
<div id="map"></div>
<p id="kinds" class="legend"></p>
<p id="layer" aria-live="polite"></p>
<div class="columns">
  <section>
    <h2>Active parameters <small>reasoned</small>
      <label><input type="checkbox" id="head" checked> count the head</label></h2>
    <div id="active"></div>
    <h2>Bits per weight <small>reasoned</small></h2>
    <div id="roles"></div>
  </section>
  <section>
    <h2>Memory against context <small>reasoned; weights and cache</small></h2>
    <div id="plot"></div>
    <div id="more"></div>
  </section>
</div>
)html";

constexpr std::string_view kScript = R"js(
const exact = n => n === null ? '?' : n.toLocaleString('en-US');
function short(n, base, units) {
  if (n === null) return '?';
  const power = Math.min(units.length - 1, Math.floor(Math.log(Math.max(n, 1)) / Math.log(base) + 1e-9));
  return Number((n / base ** power).toPrecision(4)) + units[power];
}
const count = n => short(n, 1000, ['', 'K', 'M', 'B', 'T']);
const bytes = n => short(n, 1000, [' B', ' kB', ' MB', ' GB', ' TB']);
const memory = n => short(n, 1024, [' B', ' KiB', ' MiB', ' GiB', ' TiB']);
const swatch = colour => el('i', {style: 'background:' + colour});

function showFigures() {
  $('name').append(title);
  $('summary').append([data.family, exact(data.tensor_count) + ' tensors', bytes(data.tensor_bytes),
    data.revision && 'commit ' + data.revision.slice(0, 8),
    data.claim && `its name says ${data.claim.text} (reported)`].filter(Boolean).join(' · '));
  for (const [path, label, format] of [
    ['parameters.total', 'parameters', count], ['parameters.active', 'active', count],
    ['weight_bytes_per_token', 'read per token', bytes], ['cache.bytes_per_token', 'cache per token', memory],
    ['cache.total_bytes', `cache at ${exact(data.cache.context)} tokens`, memory]]) {
    const value = path.split('.').reduce((object, key) => object[key], data);
    $('figures').append(el('div', {title: data.reasons[path] ?? exact(value)}, el('b', {}, format(value)),
                           label + ' ', el('small', {}, data.basis[path])));
  }
}

function showLayers() {
  const palette = ['#2a9d8f', '#8fb3d9', '#e07b39', '#5661b3', '#c9a227', '#b5558c', '#6b9e3f', '#8a8f98'];
  const colours = new Map();
  const colour = kind => {
    if (kind && !colours.has(kind)) colours.set(kind, palette[colours.size % palette.length]);
    return colours.get(kind) ?? 'var(--line)';
  };
  const describe = layer => [
    layer.mixer && `${layer.mixer}, ${exact(layer.mixer_parameters)} parameters`,
    layer.feed_forward && `${layer.feed_forward} feed-forward, ${exact(layer.feed_forward_parameters)} parameters`,
    layer.experts && `${exact(layer.experts_per_token)} of ${layer.experts} experts per token`,
    layer.kv_values_per_token && `caches ${exact(layer.kv_values_per_token)} values per token`,
    layer.window && `window of ${exact(layer.window)}`,
    layer.state_bytes && `${memory(layer.state_bytes)} of state`].filter(Boolean).join('; ');
  data.layers.forEach((layer, index) => {
    const button = el('button', {'aria-label': 'layer ' + index}, swatch(colour(layer.mixer)),
                      swatch(colour(layer.feed_forward)), String(index));
    button.onclick = () => {
      for (const other of $('map').children) other.setAttribute('aria-pressed', other === button);
      $('layer').replaceChildren(el('b', {}, `Layer ${index}: `), describe(layer));
    };
    $('map').append(button);
  });
  for (const [kind, value] of colours) $('kinds').append(el('span', {}, swatch(value), kind));
  $('map').firstChild?.click();
}

function showActive() {
  const head = $('head').checked;
  const total = head ? data.parameters.active : data.parameters.active_without_head;
  const rows = data.parts.map(part => {
    const active = part.part === 'head' && !head ? 0 : part.active;
    const tied = part.part === 'head' && !part.parameters && data.tied_head;
    return [part.label, tied ? 'tied' : exact(part.parameters), active === 0 ? '' : exact(active),
            el('div', {class: 'bar', style: `width:${total ? 5 * active / total : 0}rem`})];
  });
  rows.push(['total', exact(data.parameters.total), exact(total), ''].map(text => el('b', {}, text)));
  $('active').replaceChildren(table(['part', 'stored', 'active', ''], rows));
}

function showPlot() {
  if (!data.curve.length) return $('plot').append('Unknown: ' + data.reasons['cache.total_bytes']);
  const last = data.curve.at(-1), weights = data.tensor_bytes;
  const lines = [['total', 'this model', 'var(--accent)']];
  if (last.fully_allocated !== last.total) lines.push(['fully_allocated', 'windows fully allocated', '#2a9d8f']);
  if (last.all_attention > last.fully_allocated) {
    lines.push(['all_attention', 'attention in every layer', '#e07b39']);
  }
  const most = weights + Math.max(1, ...lines.map(([key]) => last[key]));
  const step = 2 ** Math.ceil(Math.log2(most / 6)), top = Math.ceil(most / step) * step;
  const x = context => 62 + 412 * context / last.context, y = size => 250 - 240 * size / top;
  const svg = el('svg', {viewBox: '0 0 510 290', role: 'img', 'aria-label': 'Memory against context'});
  const rule = (size, style) => svg.append(el('line', {x1: 62, x2: 474, y1: y(size), y2: y(size), style}));
  for (let size = 0; size <= top; size += step) {
    rule(size, 'stroke:var(--line)');
    svg.append(el('text', {x: 56, y: y(size) + 4, 'text-anchor': 'end'}, memory(size)));
  }
  for (const share of [0, .25, .5, .75, 1]) {
    const context = Math.round(share * last.context);
    svg.append(el('text', {x: x(context), y: 268, 'text-anchor': 'middle'}, exact(context)));
  }
  svg.append(el('text', {x: 268, y: 286, 'text-anchor': 'middle'},
                `tokens of context (batch ${data.cache.batch}, ${data.cache.kv_type} cache)`));
  rule(weights, 'stroke:var(--dim);stroke-dasharray:4 4');
  const legend = el('p', {class: 'legend'}, el('span', {}, swatch('var(--dim)'), 'weights ' + memory(weights)));
  for (const [key, label, colour] of lines) {
    const points = data.curve.map(point => `${x(point.context)},${y(weights + point[key])}`).join(' ');
    svg.append(el('polyline', {points, style: `fill:none;stroke-width:2.5;stroke:${colour}`}));
    legend.append(el('span', {}, swatch(colour), `${label} +${memory(last[key])}`));
  }
  $('plot').append(svg, legend);
}

function showRest() {
  $('roles').append(table(['role', 'formats', 'size', 'bits'], data.roles.map(
    role => [role.role, role.formats.join(', '), bytes(role.bytes), role.bits_per_weight?.toFixed(2) ?? '?'])));
  const section = (heading, head, rows) => rows?.length && $('more').append(el('h2', {}, heading), table(head, rows));
  section('What fits in ' + memory(data.memory?.bytes), ['type', 'weights', 'longest context'], data.memory?.fits.map(
    fit => [fit.type, memory(fit.weight_bytes), fit.weights_fit ? exact(fit.longest_context) : 'does not fit']));
  section('Convolution taps', ['layer', 'energy at lag 0, 1, …', 'mean lag'], data.taps?.map(tap => [String(tap.layer),
    tap.energy_by_lag.map(share => Math.round(100 * share) + '%').join(' '), tap.mean_lag?.toFixed(2) ?? '?']));
  section('Figures that cannot be known', ['reason'], [...new Set(Object.values(data.reasons))].map(text => [text]));
  section('Unclassified', ['tensor'], data.unclassified.map(name => [name]));
}

$('head').onchange = showActive;
for (const show of [showFigures, showLayers, showActive, showPlot, showRest]) show();
)js";

/// The page draws these points, and so does no arithmetic of its own on the cache.
Json cache_curve(const Inspection& inspection) {
  constexpr int64_t kPoints = 128;
  Json curve = Json::array();
  CacheOptions options = inspection.cache_options;
  for (int64_t i = 0; i <= kPoints && inspection.cache; ++i) {
    options.context = inspection.cache_options.context * i / kPoints;
    const CacheLedger cache = cache_ledger(inspection.ledger, options).value();
    curve.push_back({{"context", options.context},
                     {"total", cache.total_bytes},
                     {"fully_allocated", cache.fully_allocated_bytes},
                     {"all_attention", cache.all_attention_bytes ? Json(*cache.all_attention_bytes) : Json()}});
  }
  return curve;
}

}  // namespace

std::string to_html(const Inspection& inspection) {
  Json data = to_json(inspection, {});
  data["curve"] = cache_curve(inspection);
  const std::string title = inspection.name + (inspection.planned_type.empty() ? "" : " as " + inspection.planned_type);
  return html_page(title, kBody, data, kScript);
}

}  // namespace lfm::cli
