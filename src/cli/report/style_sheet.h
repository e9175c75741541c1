// The report's CSS. Whatever has a colour also has a width, a dash pattern or a label.
#pragma once

#include <string_view>

namespace urnic::cli {

inline constexpr std::string_view kReportStyleSheet = R"css(
:root {
  color-scheme: light dark;
  --paper: #fff; --ink: #1b2128; --faint: #59636e; --rule: #dde2e8; --panel: #f4f6f9;
  --wire: #b4bcc6; --alarm: #c4281c;
  --load1: #3b8fd0; --load2: #1a9474; --load3: #d98a00; --load4: #c4281c;
  --s0: #c4281c; --s1: #0b6bb5; --s2: #12876a; --s3: #c77c00; --s4: #8a4fbf; --s5: #47525e;
}
@media (prefers-color-scheme: dark) {
  :root {
    --paper: #14181d; --ink: #e4e8ed; --faint: #9ba6b2; --rule: #2e363f; --panel: #1e242b;
    --wire: #4d5864; --alarm: #ff7b6e;
    --load1: #58a8e6; --load2: #3cc29e; --load3: #f0b03c; --load4: #ff6b5e;
    --s0: #ff7b6e; --s1: #62b2f2; --s2: #3cc29e; --s3: #f0b03c; --s4: #c39bf0; --s5: #c3ccd6;
  }
}
body {
  max-width: 1080px; margin: 0 auto; padding: 16px; background: var(--paper); color: var(--ink);
  font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere;
}
h1 { margin: 0 0 8px; font-size: 24px; }
h2 { margin: 32px 0 6px; padding-bottom: 4px; border-bottom: 1px solid var(--rule); font-size: 19px; }
pre {
  max-height: 7.5em; margin: 0; padding: 6px 10px; overflow: auto; border-radius: 4px;
  background: var(--panel); font-size: 13px; white-space: pre-wrap;
}
footer { margin-top: 32px; }
.note { margin-block: 6px 10px; color: var(--faint); font-size: 13px; }
.scroll { overflow: auto; }

dl { margin: 14px 0 0; }
dl > div { display: grid; grid-template-columns: 19em 1fr; gap: 2px 20px; padding: 7px 14px; }
dl > div + div + div { border-top: 1px solid var(--rule); }
dl > div:first-child {
  display: block; margin-bottom: 6px; padding: 10px; border-left: 4px solid var(--faint);
  background: var(--panel);
}
dl > div[data-kind=bottleneck] { border-color: var(--alarm); }
dl > div:first-child dt { font-size: 20px; }
dt { font-weight: 600; }
dd { margin: 0; }

svg { overflow: visible; }
text { fill: var(--ink); font-size: 12px; }
.halo { stroke: var(--paper); stroke-width: 4px; stroke-linejoin: round; paint-order: stroke; }
.legend { display: flex; flex-wrap: wrap; gap: 2px 18px; margin: 0; padding: 0; font-size: 13px; }
.legend li { display: flex; align-items: center; gap: 6px; }
.legend svg { flex: none; width: 30px; height: 12px; }

.map { display: block; width: 100%; text-anchor: middle; }
.map rect { fill: var(--panel); stroke: var(--faint); }
.switch text { font-weight: 600; }
.switch rect { stroke: var(--ink); }
.wire, .load0 { stroke: var(--wire); stroke-width: 1; }
.load1 { color: var(--load1); --width: 2px; }
.load2 { color: var(--load2); --width: 3.5px; }
.load3 { color: var(--load3); --width: 5px; }
.load4 { color: var(--load4); --width: 7px; }
line:is(.load1, .load2, .load3, .load4) { stroke: currentColor; stroke-width: var(--width); }
.dense line:is(.load1, .load2, .load3, .load4) { stroke-width: calc(var(--width) * .6); }
marker path { fill: currentColor; }
.paused { stroke-dasharray: 6 3; }
.plain { color: var(--faint); }
.glow { stroke: var(--alarm); stroke-width: 20; stroke-linecap: round; opacity: .2; }
.culprit { fill: var(--alarm); font-size: 13px; font-weight: 700; }
.share { font-size: 11px; }
.down { fill: var(--alarm); color: var(--alarm); font-size: 18px; font-weight: 700; line-height: 1; }
.map .halo { pointer-events: none; }

.chart { margin: 20px 0 0; break-inside: avoid; }
.frame { padding: 20px 14px 40px 52px; }
.frame > svg { display: block; width: 100%; height: 160px; }
.chart .legend { margin-left: 52px; }
.empty { margin: 16px 0 0; color: var(--faint); }
.empty b { margin-right: 6px; color: var(--ink); }
.grid { stroke: var(--rule); }
.tick { stroke: var(--faint); }
.value { fill: var(--faint); text-anchor: end; }
.time { fill: var(--faint); text-anchor: middle; }
.end { text-anchor: end; }
.cut { stroke: var(--faint); stroke-dasharray: 1 3; }
.level { stroke: var(--faint); stroke-dasharray: 12 4; }
.event { stroke: var(--ink); stroke-width: 1.5; }
.line { fill: none; stroke-width: 1.8; stroke-linejoin: round; vector-effect: non-scaling-stroke; }
.s0 { stroke: var(--s0); stroke-width: 2.4; }
.s1 { stroke: var(--s1); stroke-dasharray: 9 3; }
.s2 { stroke: var(--s2); stroke-dasharray: 2 2; }
.s3 { stroke: var(--s3); stroke-dasharray: 9 2 2 2; }
.s4 { stroke: var(--s4); stroke-dasharray: 4 3; }
.s5 { stroke: var(--s5); stroke-width: 1; }
.backdrop { fill: var(--wire); opacity: .45; }
.highlight { fill: var(--load1); opacity: .1; }
.band { fill: var(--ink); opacity: 0; }
.band:hover { opacity: .08; }

.rows { max-height: 520px; }
table { width: 100%; border-collapse: collapse; font-size: 13px; }
th, td { padding: 3px 8px; border-bottom: 1px solid var(--rule); text-align: right; }
th { position: sticky; top: 0; background: var(--panel); overflow-wrap: normal; }
td { font-variant-numeric: tabular-nums; white-space: nowrap; }
.left { text-align: left; }
.zero { color: var(--faint); }
.tag { padding: 0 5px; border: 1px solid; border-radius: 8px; color: var(--alarm); font-size: 11px; }
.spark { display: block; width: 110px; height: 18px; background: var(--panel); fill: var(--s1); }

@media (max-width: 640px) {
  dl > div { display: block; padding-inline: 0; }
  .minor, .share { display: none; }
  .chart .legend { margin-left: 0; }
}
@media print { .rows { max-height: none; } }
)css";

}  // namespace urnic::cli
