"use strict";(self.rspackChunkezpz_nb=self.rspackChunkezpz_nb||[]).push([[1],{21(e,t,a){var r=a(22),o=a.n(r),n=a(23),p=(a.n(n))()(o());p.push([e.id,`/* Every colour comes from JupyterLab's theme. */

.ezpz-panel {
  background: var(--jp-layout-color1);
  color: var(--jp-ui-font-color1);
  font-size: var(--jp-ui-font-size1);
  font-variant-numeric: tabular-nums;
  min-width: var(--jp-sidebar-min-width);
  overflow-y: auto;
}

.ezpz-panel header {
  align-items: baseline;
  border-bottom: var(--jp-border-width) solid var(--jp-border-color2);
  display: flex;
  gap: 12px;
  justify-content: space-between;
  padding: 8px 10px;
}

.ezpz-panel h2 {
  font-size: var(--jp-ui-font-size0);
  font-weight: 600;
  letter-spacing: 1px;
  margin: 0;
  text-transform: uppercase;
}

.ezpz-panel header span,
.ezpz-host {
  overflow: hidden;
  text-overflow: ellipsis;
  white-space: nowrap;
}

.ezpz-panel header span,
.ezpz-headline span,
.ezpz-hint,
.ezpz-pager,
.ezpz-panel dt,
.ezpz-ranks thead,
.ezpz-ranks td div {
  color: var(--jp-ui-font-color2);
}

.ezpz-headline,
.ezpz-controls,
.ezpz-hint,
.ezpz-job,
.ezpz-mode,
.ezpz-notice,
.ezpz-card,
.ezpz-totals,
.ezpz-finder {
  margin: 10px;
}

.ezpz-headline {
  align-items: baseline;
  display: flex;
  flex-wrap: wrap;
  gap: 2px 8px;
  justify-content: space-between;
}

.ezpz-hint,
.ezpz-job {
  line-height: 1.4;
}

/* It is small enough for one line, so that the list below does not jump as the age grows. */
.ezpz-snapshot {
  font-size: var(--jp-ui-font-size0);
}

.ezpz-stale {
  opacity: 0.5;
}

/* States */

.ezpz-panel [data-state] {
  --ezpz-state: var(--jp-layout-color4);
}

.ezpz-panel [data-state='idle'] {
  --ezpz-state: var(--jp-success-color1);
}

.ezpz-panel :is([data-state='busy'], [data-state='starting']) {
  --ezpz-state: var(--jp-brand-color1);
}

.ezpz-panel [data-state='waiting'] {
  --ezpz-state: var(--jp-warn-color1);
}

.ezpz-panel :is([data-state='dead'], [data-state='stuck'], [data-state='broken']) {
  --ezpz-state: var(--jp-error-color1);
}

.ezpz-state {
  white-space: nowrap;
}

.ezpz-state::before {
  background: var(--ezpz-state);
  border-radius: 50%;
  content: '';
  display: inline-block;
  height: 8px;
  margin-right: 6px;
  width: 8px;
}

.ezpz-bar {
  display: flex;
  gap: 2px;
  height: 4px;
}

.ezpz-bar span {
  background: var(--ezpz-state);
  border-radius: 2px;
  min-width: 6px;
}

/* Controls */

.ezpz-controls {
  display: flex;
  flex-wrap: wrap;
  gap: 4px;
}

.ezpz-panel :is(button, input) {
  background: var(--jp-layout-color1);
  border: var(--jp-border-width) solid var(--jp-border-color1);
  border-radius: 3px;
  box-sizing: border-box;
  color: inherit;
  font: inherit;
  height: 26px;
  padding: 0 6px;
}

.ezpz-panel input {
  background: var(--jp-input-active-background);
  flex: 100 1 0;
  min-width: 0;
  width: 100%;
}

.ezpz-panel input::placeholder {
  color: var(--jp-ui-font-color2);
}

.ezpz-panel button {
  align-items: center;
  cursor: pointer;
  display: flex;
  justify-content: center;
}

.ezpz-controls button {
  flex: 1 0 auto;
  padding: 0 5px;
}

.ezpz-panel button svg {
  display: block;
  height: 14px;
  width: 14px;
}

.ezpz-panel button:enabled:hover {
  background: var(--jp-layout-color2);
}

.ezpz-panel button:disabled {
  opacity: 0.4;
  pointer-events: none; /* it would hide the second click of a double click from clicks.ts */
}

.ezpz-panel :is(button, input):focus-visible {
  outline: 2px solid var(--jp-brand-color1);
  outline-offset: -1px;
}

.ezpz-notice {
  border-left: 3px solid var(--jp-border-color1);
  display: flex;
  line-height: 1.4;
}

.ezpz-notice[role='alert'] {
  background: var(--jp-rendermime-error-background);
  border-color: var(--jp-error-color1);
}

.ezpz-notice div {
  flex: 1;
  max-height: 50vh;
  overflow-y: auto;
  overflow-wrap: anywhere;
  padding: 4px 0 4px 8px;
  user-select: text;
  white-space: pre-wrap;
}

.ezpz-panel .ezpz-notice > button {
  background: none;
  border: none;
}

.ezpz-notice div button {
  margin: 8px 0 4px;
}

.ezpz-whole-notice {
  font-family: var(--jp-code-font-family);
  font-size: var(--jp-code-font-size);
  line-height: 1.4;
  margin: 0;
  overflow-wrap: anywhere;
  user-select: text;
  white-space: pre-wrap;
}

.ezpz-mode {
  border-left: 3px dotted var(--jp-accent-color1);
  line-height: 1.4;
  padding: 4px 0 4px 8px;
}

.ezpz-card {
  border: var(--jp-border-width) solid var(--jp-border-color2);
  border-radius: 3px;
  line-height: 1.4;
  overflow-wrap: anywhere;
  padding: 8px;
}

.ezpz-card p {
  margin: 0 0 8px;
}

.ezpz-card.ezpz-warning {
  border-left: 3px solid var(--jp-warn-color1);
}

.ezpz-warning code {
  display: block;
  font-family: var(--jp-code-font-family);
  font-size: calc(0.9 * var(--jp-ui-font-size1));
  margin: 4px 0;
  user-select: text;
}

.ezpz-name {
  color: var(--jp-ui-font-color2);
  font-size: var(--jp-ui-font-size0);
  user-select: text;
}

.ezpz-card .ezpz-controls {
  margin: 8px 0 0;
}

/* Ranks */

:is(.ezpz-totals, .ezpz-card) dl {
  display: grid;
  gap: 4px 12px;
  grid-template-columns: auto 1fr;
  margin: 10px 0 0;
}

:is(.ezpz-totals, .ezpz-card) dd {
  margin: 0;
  text-align: right;
}

.ezpz-urgent {
  color: var(--jp-error-color1);
  font-weight: 600;
}

.ezpz-pager {
  align-items: center;
  display: flex;
  gap: 4px;
  margin-top: 6px;
}

.ezpz-pager span {
  flex: 1;
}

.ezpz-pager button {
  width: 26px;
}

.ezpz-ranks {
  border-collapse: collapse;
  user-select: text;
  width: 100%;
}

.ezpz-ranks :is(th, td) {
  font-weight: normal;
  padding: 3px 0 3px 10px;
  text-align: left;
  vertical-align: baseline;
  white-space: nowrap;
}

.ezpz-ranks :is(thead th, td):last-child {
  padding: 3px 10px 3px 4px;
  text-align: right;
}

.ezpz-pid {
  font-size: var(--jp-ui-font-size0);
  width: 0; /* it runs on under the device, and does not widen the table */
}

.ezpz-ranks .ezpz-host {
  background: var(--jp-layout-color2);
  font-weight: 600;
  max-width: 0; /* a long name is cut, and does not widen the table */
  padding-right: 10px;
}

/* Variables */

.ezpz-variables {
  border-top: var(--jp-border-width) solid var(--jp-border-color2);
  line-height: 1.4;
  margin-top: 10px;
  overflow-wrap: anywhere;
}

.ezpz-heading {
  align-items: center;
  display: flex;
  justify-content: space-between;
  margin: 10px;
}

.ezpz-variables ul {
  list-style: none;
  margin: 0;
  padding: 0;
  user-select: text;
}

.ezpz-variables ul[data-outdated='true'] {
  opacity: 0.8;
}

.ezpz-outdated {
  color: var(--jp-ui-font-color1);
  white-space: nowrap;
}

.ezpz-variables li {
  border-top: var(--jp-border-width) solid var(--jp-border-color2);
  padding: 5px 10px;
}

.ezpz-variables code {
  font-family: var(--jp-code-font-family);
  font-size: var(--jp-ui-font-size1);
  line-height: inherit;
}

.ezpz-variable {
  align-items: baseline;
  display: flex;
  flex-wrap: wrap;
  gap: 0 8px;
  justify-content: space-between;
}

.ezpz-variable code {
  font-weight: 600;
}

.ezpz-variable .ezpz-state {
  --ezpz-state: var(--jp-layout-color4);

  white-space: normal;
}

.ezpz-variable [data-across='same'] {
  --ezpz-state: var(--jp-success-color1);
}

.ezpz-variable [data-across='sharded'] {
  --ezpz-state: var(--jp-brand-color1);
}

.ezpz-variable :is([data-across='differs'], [data-across='only']) {
  --ezpz-state: var(--jp-warn-color1);
}

.ezpz-facts,
.ezpz-value span {
  color: var(--jp-ui-font-color2);
}

/* A line breaks between facts, and within one only if it is too long by itself. */
.ezpz-facts span {
  display: inline-block;
  white-space: pre-wrap;
}

.ezpz-variables .ezpz-value {
  display: block;
  font-size: calc(0.9 * var(--jp-ui-font-size1));
  white-space: pre-wrap;
}

/* Cells */

.cm-editor.ezpz-distributed::before {
  background: var(--jp-accent-color1);
  content: '';
  inset: 0 auto 0 0;
  position: absolute;
  width: 3px;
  z-index: 1;
}

.cm-editor.ezpz-distributed {
  padding-left: 3px;
}

/* In automatic mode, a cell without a line of its own says where it would run. */
.jp-Cell[data-ezpz-place] .jp-InputArea-editor::after {
  color: var(--jp-ui-font-color2);
  content: var(--ezpz-label);
  display: block;
  font-size: var(--jp-ui-font-size0);
  padding: 0 6px 2px;
  text-align: right;
}

.jp-Cell[data-ezpz-place*='rank'] .jp-InputArea-editor {
  border-left: 3px dotted var(--jp-accent-color1);
}

.ezpz-distributed .ezpz-magic {
  background: color-mix(in srgb, var(--jp-accent-color1) 12%, transparent);
}

/* Python's colours mean nothing on this line. */
.cm-editor.ezpz-distributed .ezpz-magic,
.cm-editor.ezpz-distributed .ezpz-magic span {
  color: var(--jp-content-font-color1);
  font-style: normal;
  font-weight: 600;
}
`,""]),a.d(t,{},{A:p})},23(e){e.exports=function(e){var t=[];return t.toString=function(){return this.map(function(t){var a="",r=void 0!==t[5];return t[4]&&(a+="@supports (".concat(t[4],") {")),t[2]&&(a+="@media ".concat(t[2]," {")),r&&(a+="@layer".concat(t[5].length>0?" ".concat(t[5]):""," {")),a+=e(t),r&&(a+="}"),t[2]&&(a+="}"),t[4]&&(a+="}"),a}).join("")},t.i=function(e,a,r,o,n){"string"==typeof e&&(e=[[null,e,void 0]]);var p={};if(r)for(var i=0;i<this.length;i++){var s=this[i][0];null!=s&&(p[s]=!0)}for(var l=0;l<e.length;l++){var c=[].concat(e[l]);r&&p[c[0]]||(void 0!==n&&(void 0===c[5]||(c[1]="@layer".concat(c[5].length>0?" ".concat(c[5]):""," {").concat(c[1],"}")),c[5]=n),a&&(c[2]&&(c[1]="@media ".concat(c[2]," {").concat(c[1],"}")),c[2]=a),o&&(c[4]?(c[1]="@supports (".concat(c[4],") {").concat(c[1],"}"),c[4]=o):c[4]="".concat(o)),t.push(c))}},t}},22(e){e.exports=function(e){return e[1]}},14(e,t,a){a.r(t);var r=a(15),o=a.n(r),n=a(16),p=a.n(n),i=a(17),s=a.n(i),l=a(18),c=a.n(l),d=a(19),z=a.n(d),u=a(20),f=a.n(u),h=a(21),v={};v.styleTagTransform=f(),v.setAttributes=c(),v.insert=s().bind(null,"head"),v.domAPI=p(),v.insertStyleElement=z(),o()(h.A,v);let b=h.A&&h.A.locals?h.A.locals:void 0;a.d(t,{},{default:b})},15(e){var t=[];function a(e){for(var a=-1,r=0;r<t.length;r++)if(t[r].identifier===e){a=r;break}return a}function r(e,r){for(var o={},n=[],p=0;p<e.length;p++){var i=e[p],s=r.base?i[0]+r.base:i[0],l=o[s]||0,c="".concat(s," ").concat(l);o[s]=l+1;var d=a(c),z={css:i[1],media:i[2],sourceMap:i[3],supports:i[4],layer:i[5]};if(-1!==d)t[d].references++,t[d].updater(z);else{var u=function(e,t){var a=t.domAPI(t);return a.update(e),function(t){t?(t.css!==e.css||t.media!==e.media||t.sourceMap!==e.sourceMap||t.supports!==e.supports||t.layer!==e.layer)&&a.update(e=t):a.remove()}}(z,r);r.byIndex=p,t.splice(p,0,{identifier:c,updater:u,references:1})}n.push(c)}return n}e.exports=function(e,o){var n=r(e=e||[],o=o||{});return function(e){e=e||[];for(var p=0;p<n.length;p++){var i=a(n[p]);t[i].references--}for(var s=r(e,o),l=0;l<n.length;l++){var c=a(n[l]);0===t[c].references&&(t[c].updater(),t.splice(c,1))}n=s}}},17(e){var t={};e.exports=function(e,a){var r=function(e){if(void 0===t[e]){var a=document.querySelector(e);if(window.HTMLIFrameElement&&a instanceof window.HTMLIFrameElement)try{a=a.contentDocument.head}catch(e){a=null}t[e]=a}return t[e]}(e);if(!r)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");r.appendChild(a)}},19(e){e.exports=function(e){var t=document.createElement("style");return e.setAttributes(t,e.attributes),e.insert(t,e.options),t}},18(e,t,a){e.exports=function(e){var t=a.nc;t&&e.setAttribute("nonce",t)}},16(e){e.exports=function(e){if("u"<typeof document)return{update:function(){},remove:function(){}};var t=e.insertStyleElement(e);return{update:function(a){var r,o,n;r="",a.supports&&(r+="@supports (".concat(a.supports,") {")),a.media&&(r+="@media ".concat(a.media," {")),(o=void 0!==a.layer)&&(r+="@layer".concat(a.layer.length>0?" ".concat(a.layer):""," {")),r+=a.css,o&&(r+="}"),a.media&&(r+="}"),a.supports&&(r+="}"),(n=a.sourceMap)&&"u">typeof btoa&&(r+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(n))))," */")),e.styleTagTransform(r,t,e.options)},remove:function(){var e;null===(e=t).parentNode||e.parentNode.removeChild(e)}}}},20(e){e.exports=function(e,t){if(t.styleSheet)t.styleSheet.cssText=e;else{for(;t.firstChild;)t.removeChild(t.firstChild);t.appendChild(document.createTextNode(e))}}}}]);